{{/* A pod template. Takes the root and a component: server, or a name that starts with worker. */}}
{{- define "truedraft.pod" -}}
{{- $component := .component -}}
{{- $serves := eq $component "server" -}}
{{- $pins := and $serves (include "truedraft.pins" .root | fromJson) -}}
{{- with .root -}}
metadata:
  labels:
    {{- include "truedraft.selector" . | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
    {{- with .Values.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  annotations:
    {{- $container := dict "kubectl.kubernetes.io/default-container" ($serves | ternary "server" "worker") }}
    {{- merge $container .Values.podAnnotations | toYaml | nindent 4 }}
spec:
  automountServiceAccountToken: false
  {{- /* Services named truedraft or ray would otherwise set TRUEDRAFT_* and RAY_* variables. */}}
  enableServiceLinks: false
  {{- /* The pod's first process then reaps what a crashed rank leaves behind. */}}
  shareProcessNamespace: true
  terminationGracePeriodSeconds: {{ include "truedraft.graceSeconds" . }}
  securityContext:
    {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $field, $value := pick .Values "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
  {{- if $value }}
  {{- dict $field $value | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- if and $pins (not .Values.serviceAccountName) }}
  serviceAccountName: {{ include "truedraft.name" . }}
  {{- end }}
  {{- if not .Values.affinity }}
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels:
                {{- include "truedraft.selector" . | nindent 16 }}
  {{- end }}
  {{- if $pins }}
  initContainers:
    - {{ include "truedraft.pinContainer" . | indent 6 | trim }}
  {{- end }}
  containers:
    {{- if and $serves .Values.kuberay.enabled }}
    - {{ include "truedraft.headContainer" . | indent 6 | trim }}
    {{- end }}
    - {{ include ($serves | ternary "truedraft.serverContainer" "truedraft.workerContainer") . | indent 6 | trim }}
  volumes:
    {{- if .Values.cache.existingClaim }}
    - name: cache
      persistentVolumeClaim: {claimName: {{ quote .Values.cache.existingClaim }}}
    {{- else if not .Values.cache.persistent }}
    - name: cache
      emptyDir: {sizeLimit: {{ .Values.cache.size }}}
    {{- end }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}
    - name: tmp
      emptyDir: {}
    {{- if $pins }}
    - name: kubernetes
      projected:
        sources:
          - serviceAccountToken: {path: token}
          - configMap: {name: kube-root-ca.crt}
    {{- end }}
    {{- with and $serves (include "truedraft.apiKeySecret" .) }}
    - name: api-key
      secret:
        secretName: {{ quote . }}
        items: [{key: api-key, path: api-key}]
    {{- end }}
    {{- if and $serves .Values.secrets.tls }}
    - name: tls
      secret: {secretName: {{ quote .Values.secrets.tls }}}
    {{- end }}
    {{- with .Values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
