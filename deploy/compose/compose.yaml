# pilotlight with Prometheus and Grafana on one machine:
#   docker compose up --build            Grafana is at http://127.0.0.1:3000
#   docker compose --env-file pyroscope.env up --build
#
# pilotlight needs the host's network to see its interfaces. The others join it there, and
# everything listens on loopback only.
name: pilotlight

services:
  pilotlight:
    image: localhost/pilotlight:0.1.0
    build: {context: ../.., dockerfile: deploy/Containerfile}
    command: [serve, --watch-config, "--config=/etc/pilotlight/${PILOTLIGHT_CONFIG:-local}.yml"]
    pid: host
    network_mode: host
    read_only: true
    environment: {CACHE_DIRECTORY: /var/cache/pilotlight, STATE_DIRECTORY: /var/lib/pilotlight}
    cap_drop: [ALL]
    cap_add: [BPF, PERFMON, SYS_ADMIN, SYS_PTRACE, SYSLOG, DAC_READ_SEARCH, LEASE, SYS_NICE, NET_ADMIN]
    security_opt: ["apparmor=unconfined", "label=type:spc_t", "no-new-privileges=true"]
    volumes:
      - ./pilotlight:/etc/pilotlight:ro
      - /sys/kernel/tracing:/sys/kernel/tracing:ro
      - cache:/var/cache/pilotlight
      - data:/var/lib/pilotlight
    restart: unless-stopped

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
      - --enable-feature=exemplar-storage
    network_mode: host
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../config/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      PROMETHEUS_URL: http://127.0.0.1:9090
      # pilotlight answers Pyroscope's queries from its own history.
      PYROSCOPE_URL: ${PYROSCOPE_URL:-http://127.0.0.1:9947}
    network_mode: host
    volumes:
      - ../../dashboards/provisioning/datasources.yml:/etc/grafana/provisioning/datasources/pilotlight.yml:ro
      - ../../dashboards/provisioning/dashboards.yml:/etc/grafana/provisioning/dashboards/pilotlight.yml:ro
      - ../../dashboards:/var/lib/grafana/dashboards/pilotlight:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

  # Pyroscope opens several ports, so it stays on a network of its own and publishes one.
  pyroscope:
    image: docker.io/grafana/pyroscope:1.14.0
    profiles: [pyroscope]
    ports: ["127.0.0.1:4040:4040"]
    volumes:
      - pyroscope:/data
    restart: unless-stopped

volumes:
  cache:
  data:
  grafana:
  prometheus:
  pyroscope:
