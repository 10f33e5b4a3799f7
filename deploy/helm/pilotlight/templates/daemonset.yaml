{{- $scheme := dig "server" "tls" "" .Values.config | empty | ternary "HTTP" "HTTPS" -}}
{{- $ownCache := false }}
{{- range .Values.extraEnv }}{{ if has .name (list "CACHE_DIRECTORY" "XDG_CACHE_HOME") }}{{ $ownCache = true }}{{ end }}{{ end }}
{{- $ownMount := false }}
{{- range .Values.extraVolumeMounts }}{{ if eq (clean .mountPath) "/var/cache/pilotlight" }}{{ $ownMount = true }}{{ end }}{{ end }}
{{- $dataDir := dig "storage" "dir" "" .Values.config | default "/var/lib/pilotlight" | clean }}
{{- $ownData := false }}
{{- range .Values.extraVolumeMounts }}{{ if eq (clean .mountPath) $dataDir }}{{ $ownData = true }}{{ end }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "pilotlight.metadata" (dict "root" .) }}
spec:
  selector:
    matchLabels:
      {{- include "pilotlight.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- include "pilotlight.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with pick .Values "priorityClassName" "nodeSelector" "tolerations" "affinity" "imagePullSecrets" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: pilotlight
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/pilotlight/pilotlight.yml
            - --watch-config
            - --listen={{ .Values.listen.address }}:{{ .Values.listen.port }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - {name: STATE_DIRECTORY, value: {{ $dataDir | quote }}}
            {{- if not $ownCache }}
            - {name: CACHE_DIRECTORY, value: /var/cache/pilotlight}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - name: http
              containerPort: {{ .Values.listen.port }}
          readinessProbe:
            httpGet: {path: /-/ready, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          # Patient, since an overloaded node is when the history matters most.
          livenessProbe:
            httpGet: {path: /-/healthy, port: http, scheme: {{ $scheme }}}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            {{- if .Values.resources }}
            {{- toYaml .Values.resources | nindent 12 }}
            {{- else }}
            {{- include "pilotlight.resources" . | nindent 12 }}
            {{- end }}
          securityContext:
            privileged: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # The default AppArmor and SELinux profiles forbid reading other processes' files.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add: [{{ include "pilotlight.capabilities" . }}]
          volumeMounts:
            - {name: config, mountPath: /etc/pilotlight, readOnly: true}
            {{- if not $ownMount }}
            - {name: pilotlight-cache, mountPath: /var/cache/pilotlight}
            {{- end }}
            {{- if not $ownData }}
            - {name: pilotlight-data, mountPath: {{ $dataDir | quote }}}
            {{- end }}
            {{- if .Values.auth.existingSecret }}
            - {name: auth, mountPath: /etc/pilotlight-auth, readOnly: true}
            {{- end }}
            {{- if .Values.tracefs }}
            - {name: tracefs, mountPath: /sys/kernel/tracing, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ include "pilotlight.name" . }}}
        - name: pilotlight-cache
          {{- .Values.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- if not $ownData }}
        - name: pilotlight-data
          {{- .Values.dataVolume | default (dict "hostPath" (dict "path" "/var/lib/pilotlight" "type" "DirectoryOrCreate")) | toYaml | nindent 10 }}
        {{- end }}
        {{- with .Values.auth.existingSecret }}
        - name: auth
          secret: {secretName: {{ . }}}
        {{- end }}
        {{- if .Values.tracefs }}
        - name: tracefs
          hostPath: {path: /sys/kernel/tracing}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
