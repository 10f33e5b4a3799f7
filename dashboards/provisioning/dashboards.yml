# For /etc/grafana/provisioning/dashboards/. Put the JSON files at the path below.
apiVersion: 1
providers:
  - name: pilotlight
    folder: pilotlight
    type: file
    options:
      path: /var/lib/grafana/dashboards/pilotlight
