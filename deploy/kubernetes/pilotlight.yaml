# Rendered from deploy/helm/pilotlight by scripts/render-manifests. Change the chart, not this file.
apiVersion: v1
kind: Namespace
metadata:
  name: pilotlight
  labels:
    # The only Pod Security level that admits host namespaces.
    pod-security.kubernetes.io/enforce: privileged
---
# Source: pilotlight/templates/resourcequota.yaml
# GKE admits pods of a system priority class only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: pilotlight
  namespace: pilotlight
  labels:
    app.kubernetes.io/name: pilotlight
    app.kubernetes.io/instance: pilotlight
    app.kubernetes.io/version: "0.1.0"
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}

---
# Source: pilotlight/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: pilotlight
  namespace: pilotlight
  labels:
    app.kubernetes.io/name: pilotlight
    app.kubernetes.io/instance: pilotlight
    app.kubernetes.io/version: "0.1.0"
data:
  pilotlight.yml: |
    limits:
      cpu: 1%
      cpu_per_core: 5%
      memory: 128MiB

---
# Source: pilotlight/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pilotlight
  namespace: pilotlight
  labels:
    app.kubernetes.io/name: pilotlight
    app.kubernetes.io/instance: pilotlight
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: pilotlight
      app.kubernetes.io/instance: pilotlight
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pilotlight
        app.kubernetes.io/instance: pilotlight
    spec:
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity: {}
      imagePullSecrets: []
      nodeSelector:
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      containers:
        - name: pilotlight
          image: "localhost/pilotlight:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --config=/etc/pilotlight/pilotlight.yml
            - --watch-config
            - --listen=0.0.0.0:9947
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - {name: STATE_DIRECTORY, value: "/var/lib/pilotlight"}
            - {name: CACHE_DIRECTORY, value: /var/cache/pilotlight}
          ports:
            - name: http
              containerPort: 9947
          readinessProbe:
            httpGet: {path: /-/ready, port: http, scheme: HTTP}
            timeoutSeconds: 5
          # Patient, since an overloaded node is when the history matters most.
          livenessProbe:
            httpGet: {path: /-/healthy, port: http, scheme: HTTP}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              memory: 192Mi
          securityContext:
            privileged: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # The default AppArmor and SELinux profiles forbid reading other processes' files.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_ADMIN, SYS_PTRACE, SYSLOG, DAC_READ_SEARCH, LEASE, SYS_NICE, NET_ADMIN]
          volumeMounts:
            - {name: config, mountPath: /etc/pilotlight, readOnly: true}
            - {name: pilotlight-cache, mountPath: /var/cache/pilotlight}
            - {name: pilotlight-data, mountPath: "/var/lib/pilotlight"}
            - {name: tracefs, mountPath: /sys/kernel/tracing, readOnly: true}
      volumes:
        - name: config
          configMap: {name: pilotlight}
        - name: pilotlight-cache
          emptyDir: {}
        - name: pilotlight-data
          hostPath:
            path: /var/lib/pilotlight
            type: DirectoryOrCreate
        - name: tracefs
          hostPath: {path: /sys/kernel/tracing}
