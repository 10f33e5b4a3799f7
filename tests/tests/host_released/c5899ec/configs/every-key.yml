# With every-key-files.yml, each key and each allowed word of the release, at the ends of their ranges.
x-shared: &shared {sample: 1000000, slow: 250us}
listen: "[::]:9947"
window: 10m
history: 1w
labels: {cluster: prod}
node: worker-1
targets:
  pids: [1, 4194304]
  comms: [nginx]
  cgroups: [/system.slice]
  namespaces: [shop]
  pods: [web-*]
  containers: [db]
  runtimes: [containerd, cri-o, docker, podman]
cpu:
  enabled: false
  frequency: 10000
  stack_bytes: 256KiB
  source_lines: false
  debug_dirs: [/opt/debug]
  debuginfod: ["https://debuginfod.example"]
drops:
  enabled: false
  reasons: false
  stacks_per_second: 10000
  net_rx_timing: false
  uplinks: [eth*]
  classes: {NO_SOCKET: loss, NETFILTER_DROP: policy, TCP_OLD_DATA: benign}
  max_series: 100000
  forget_after: 5m
  zero_for: 1m
default_probes: false
presets: [block, filesystem, nfs, nfsd, receive, tcp]
probes:
  - vfs_open
  - {<<: *shared, function: vfs_statx, name: stat, mechanism: fentry, by: [cpu, comm, pod], max_series: 10000}
  - {function: nfsd4_close, module: nfsd, mechanism: kprobe}
  - {function: net_tx_action, mechanism: tracepoint}
  - {function: "shop::Cart::total", binary: /usr/bin/shop, mechanism: auto}
events:
  - name: switches
    match: ["sched:*", "!sched_waking"]
    where: prev_comm ~ "nginx*" && prev_state & 2
    by: [comm, cpu, pod, prev_state]
    max_series: 100000
    stacks: true
    snapshot: true
limits: {cpu: "off", cpu_per_core: 100%, memory: 1GiB, series: 1000000}
export:
  flush_timeout: 10s
  otlp:
    endpoint: http://collector.example:4317
    protocol: grpc
    profiles: true
    metrics: false
    metrics_interval: 15s
    timeout: 5s
    compression: none
    headers: {x-team: shop}
    bearer_token: not-a-secret
  pyroscope:
    url: https://profiles.example
    tenant: team-a
    timeout: 5s
    compression: gzip
    headers: {x-team: shop}
    basic_auth: {username: "12345", password: not-a-secret}
server:
  basic_auth: {username: grafana, password: not-a-secret}
  bearer_token: not-a-secret
  max_requests: 4096
  max_request_size: 1MiB
  max_profile_duration: 10m
  timeout: 1m
