{{- define "pilotlight.name" -}}
{{- if contains .Chart.Name .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-{{ .Chart.Name }}{{ end -}}
{{- end }}

{{- define "pilotlight.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* An object's metadata, given the chart's `root`, and optionally a name `suffix` and more `labels`. */}}
{{- define "pilotlight.metadata" -}}
metadata:
  name: {{ include "pilotlight.name" .root }}{{ .suffix | default "" }}
  namespace: {{ .root.Release.Namespace }}
  labels:
    {{- include "pilotlight.selector" .root | nindent 4 }}
    app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/*
The CPU request is the weight that keeps pilotlight running on an overloaded node. The margin over
limits.memory is for the page cache of the files that it reads.
*/}}
{{- define "pilotlight.resources" -}}
{{- $memory := dig "limits" "memory" "" .Values.config | toString }}
{{- if not (regexMatch "^[0-9]+[MG]iB$" $memory) }}
{{- fail (printf "config.limits.memory is %q; give whole MiB or GiB, such as 128MiB, or set `resources`" $memory) }}
{{- end }}
{{- $mebibytes := mul (regexFind "[0-9]+" $memory | atoi) (hasSuffix "GiB" $memory | ternary 1024 1) -}}
requests:
  cpu: 100m
  memory: {{ $mebibytes }}Mi
limits:
  memory: {{ div (mul $mebibytes 3) 2 }}Mi
{{- end }}

{{/* Beside SYS_ADMIN, the extra ones add next to no power. A narrower list is left as it is. */}}
{{- define "pilotlight.capabilities" -}}
{{- $chosen := .Values.capabilities | default list }}
{{- $extra := has "SYS_ADMIN" $chosen | ternary (.Values.extraCapabilities | default list) list }}
{{- concat $chosen $extra | uniq | join ", " }}
{{- end }}
