# For /etc/grafana/provisioning/datasources/. Grafana fills in the URLs from its environment.
# PYROSCOPE_URL is a Pyroscope server, or one node's pilotlight, such as http://127.0.0.1:9947.
apiVersion: 1
datasources:
  - name: pilotlight metrics
    uid: pilotlight-metrics
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
  - name: pilotlight profiles
    uid: pilotlight-profiles
    type: grafana-pyroscope-datasource
    access: proxy
    url: $PYROSCOPE_URL
