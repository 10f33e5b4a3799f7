{{- if and .Values.resourceQuota (hasPrefix "system-" (.Values.priorityClassName | default "")) -}}
# GKE admits pods of a system priority class only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
{{ include "pilotlight.metadata" (dict "root" .) }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName }}]}
{{- end }}
