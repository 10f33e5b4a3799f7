image:
  # No image is published: build deploy/Containerfile and push it to a registry of yours.
  repository: localhost/pilotlight
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# On the node's own network. For IPv6, the address is "[::]".
listen:
  address: 0.0.0.0
  port: 9947

# pilotlight's config file. The pods load a change by themselves, without a restart.
config:
  limits:
    cpu: 1%
    cpu_per_core: 5%
    # In MiB or GiB. The container requests this much, and is limited to half as much again.
    # Nodes with more than 40 CPUs need 2MiB more for each further one.
    memory: 128MiB

# Replaces the requests and limits that follow from config.limits.memory. Set no CPU limit: a
# throttled exporter loses samples, and config.limits.cpu also covers the time spent in the kernel.
resources: {}

auth:
  # A Secret whose key `token` every request but the health checks must carry as a bearer token.
  existingSecret: ""

# docs/kernels.md says what each is for.
capabilities: [BPF, PERFMON, SYS_ADMIN, SYS_PTRACE, SYSLOG, DAC_READ_SEARCH]
# Granted too if SYS_ADMIN is. They keep a probed binary from being rewritten under its breakpoints,
# the rings drained on an overloaded node, and conntrack's statistics readable on Ubuntu's kernels.
extraCapabilities: [LEASE, SYS_NICE, NET_ADMIN]

# The volume for the data folder, which takes up to config.storage.max_size, 512MiB by default. By default
# it is the node's /var/lib/pilotlight, so that it outlasts the pod. `{emptyDir: {}}` leaves nothing on the node.
dataVolume: {}

# The volume for downloads from debuginfod, which take up to 3GiB. By default, an emptyDir.
cacheVolume: {}

# Mounts /sys/kernel/tracing, which `events` needs.
tracefs: true

# These two need the Prometheus Operator. `labels` are for its selectors.
podMonitor:
  enabled: false
  interval: 30s
  # With config.server.tls: how Prometheus checks the certificate.
  tlsConfig: {}
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# One ConfigMap for each dashboard, labelled for Grafana's sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"

priorityClassName: system-node-critical
# For a system- class, the ResourceQuota without which GKE makes no pods. It limits nothing.
resourceQuota: true
nodeSelector:
  kubernetes.io/os: linux
  kubernetes.io/arch: amd64
tolerations:
  - operator: Exists
affinity: {}
podAnnotations: {}
podLabels: {}

# Such as HTTPS_PROXY, OTEL_EXPORTER_OTLP_HEADERS from a Secret, or a volume of certificates.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
