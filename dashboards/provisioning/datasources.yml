# For /etc/grafana/provisioning/datasources/. Grafana fills in the URLs from its environment.
# PYROSCOPE_URL is a Pyroscope server, or one node's pilotlight, such as http://127.0.0.1:9947.
apiVersion: 1
datasources:
  - name: pilotlight metrics
    uid: pilotlight-metrics
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    jsonData:
      # Links a slow call's exemplar to its stack. A panel's own links do not apply to exemplars.
      # Grafana reads $$ as $. In its settings page, write a single one.
      exemplarTraceIdDestinations:
        - name: until
          urlDisplayLabel: Stack of this slow call
          url: http://$${__data.fields.instance}/debug/pprof/slow?format=svg&probe=$${__data.fields.probe:percentencode}&from=$${__data.fields.from}&until=$${__data.fields.until}
  - name: pilotlight profiles
    uid: pilotlight-profiles
    type: grafana-pyroscope-datasource
    access: proxy
    url: $PYROSCOPE_URL
    jsonData:
      # Whole 10 s windows. At the default of 15 s, a Pyroscope server's graphs are a sawtooth.
      minStep: 20s
