{{- $config := deepCopy .Values.config }}
{{- if .Values.auth.existingSecret }}
{{- $config = merge $config (dict "server" (dict "bearer_token_file" "/etc/pilotlight-auth/token")) }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
{{ include "pilotlight.metadata" (dict "root" .) }}
data:
  pilotlight.yml: |
    {{- toYaml $config | nindent 4 }}
