# yaml-language-server: $schema=schema.json
# A node that serves NFS and a web application, and pushes its profiles.

listen: :9947
labels: {cluster: prod}

drops:
  classes: {NO_SOCKET: loss} # here every port that gets traffic should be open
  zero_for: 1m               # Prometheus and the OTLP sink both read the metrics

presets: [tcp]
probes:
  - vfs_fsync_range          # short for {function: vfs_fsync_range}
  - function: nfsd4_open
    module: nfsd
    name: nfs_open
    slow: 5ms                # keep the stack of a slower call
  - function: vfs_read
    sample: 8                # time one call in 8
    by: [file->f_mode]
  - function: handle_request
    binary: /usr/bin/myserver
    by: [pod, retval]
  - usdt: postgresql:query   # from query__start to query__done
    binary: postgres

events:
  - name: retransmits
    match: tcp:tcp_retransmit_skb
    stacks: true

export:
  otlp: {endpoint: "http://127.0.0.1:4318"}
  pyroscope: {url: "http://127.0.0.1:4040"}
