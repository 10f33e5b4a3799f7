{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "pilotlight.metadata" (dict "root" . "labels" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "pilotlight.selector" . | nindent 6 }}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.podMonitor.interval }}
      # `namespace` and `pod` on a series say whose packets were dropped, not who reported it.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: labeldrop, regex: namespace|pod|container}
      {{- with .Values.auth.existingSecret }}
      authorization:
        credentials: {name: {{ . }}, key: token}
      {{- end }}
      {{- with .Values.podMonitor.tlsConfig }}
      scheme: https
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
