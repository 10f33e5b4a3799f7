# The keys that name files, and the lower ends of the ranges.
window: 100ms
history: 100ms
cpu: {frequency: 1, stack_bytes: 8KiB}
drops: {stacks_per_second: 0, max_series: 20}
probes: [{function: vfs_read, sample: 1, by: [file->f_mode], max_series: 1}]
events: [{match: sched_switch, max_series: 1}]
limits: {memory: 16MiB, series: 100}
export:
  otlp:
    endpoint: https://collector.example
    protocol: http/protobuf
    header_files: {x-key: /etc/pilotlight/key}
    basic_auth: {username: me, password_file: /etc/pilotlight/password}
    tls: &tls
      ca_file: /etc/pilotlight/ca.crt
      cert_file: /etc/pilotlight/tls.crt
      key_file: /etc/pilotlight/tls.key
      server_name: back-end.example
  pyroscope:
    url: https://profiles.example
    header_files: {x-key: /etc/pilotlight/key}
    bearer_token_file: /etc/pilotlight/token
    tls: *tls
server:
  tls: {cert_file: /etc/pilotlight/tls.crt, key_file: /etc/pilotlight/tls.key}
  basic_auth: {username: grafana, password_file: /etc/pilotlight/password}
  bearer_token_file: /etc/pilotlight/token
  max_requests: 1
