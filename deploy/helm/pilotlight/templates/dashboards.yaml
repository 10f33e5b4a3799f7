{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
{{- $name := base $path | trimSuffix ".json" | trimPrefix "pilotlight-" | replace "_" "-" }}
---
apiVersion: v1
kind: ConfigMap
{{ include "pilotlight.metadata" (dict "root" $ "suffix" (print "-dashboard-" $name) "labels" $.Values.dashboards.labels) }}
data:
  pilotlight-{{ $name }}.json: |
    {{- $.Files.Get $path | nindent 4 }}
{{- end }}
{{- end }}
