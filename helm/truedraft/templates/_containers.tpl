{{/*
Stopping, in seconds from the deletion of a server's pods:
  5            the Service has stopped sending new connections, and the server gets SIGTERM
  + drain      open requests have ended
  + 20         the server has gone, and workers stop waiting for it
  + 15         the kubelet kills what is left
*/}}
{{- define "truedraft.outliveSeconds" }}{{ add 5 .Values.drainSeconds 20 }}{{ end }}
{{- define "truedraft.graceSeconds" }}{{ add (include "truedraft.outliveSeconds" .) 15 }}{{ end }}

{{- define "truedraft.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{- define "truedraft.mounts" -}}
- {name: cache, mountPath: /cache}
- {name: shared-memory, mountPath: /dev/shm}
- {name: tmp, mountPath: /tmp}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "truedraft.env" -}}
- {name: HOME, value: /tmp}
- {name: HF_HOME, value: /cache}
{{- with .Values.secrets.hubToken }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: token}
{{- end }}
{{- if include "truedraft.clustered" . }}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- name: RAY_AUTH_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "truedraft.rayTokenSecret" . | quote }}, key: auth_token}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "truedraft.outliveServer" -}}
lifecycle:
  preStop:
    exec:
      command:
        - python
        - -c
        - |
          {{- .Files.Get "files/outlive_server.py" | trim | nindent 10 }}
        - {{ include "truedraft.outliveSeconds" . | quote }}
{{- end }}

{{- define "truedraft.pinContainer" -}}
name: pin-revisions
{{ include "truedraft.container" . }}
command:
  - python
  - -c
  - |
    {{- .Files.Get "files/pin_revisions.py" | trim | nindent 4 }}
args:
  - /kubernetes
  - /api/v1/namespaces/{{ .Release.Namespace }}/configmaps/{{ include "truedraft.name" . }}-revisions
  - {{ include "truedraft.pins" . | quote }}
env:
  {{- include "truedraft.env" . | nindent 2 }}
{{- /* Limits keep the pod Guaranteed, and a part of a CPU takes none of the server's own cores. */}}
resources:
  limits: {cpu: 500m, memory: 512Mi}
volumeMounts:
  {{- include "truedraft.mounts" . | nindent 2 }}
  - {name: kubernetes, mountPath: /kubernetes, readOnly: true}
{{- end }}

{{- define "truedraft.serverContainer" -}}
{{- $pins := include "truedraft.pins" . | fromJson -}}
{{- $scheme := include "truedraft.scheme" . | upper -}}
name: server
{{ include "truedraft.container" . }}
command: [truedraft]
args:
  - serve
  - {{ printf "--model=%s" .Values.model | quote }}
  {{- with hasKey $pins "MODEL_COMMIT" | ternary "$(MODEL_COMMIT)" .Values.revision }}
  - {{ printf "--revision=%s" . | quote }}
  {{- end }}
  {{- with .Values.lora }}
  - {{ printf "--lora=%s" . | quote }}
  {{- end }}
  {{- with hasKey $pins "LORA_COMMIT" | ternary "$(LORA_COMMIT)" .Values.loraRevision }}
  - {{ printf "--lora-revision=%s" . | quote }}
  {{- end }}
  - {{ printf "--draft=%s" .Values.draft | quote }}
  {{- with hasKey $pins "DRAFT_COMMIT" | ternary "$(DRAFT_COMMIT)" .Values.draftRevision }}
  - {{ printf "--draft-revision=%s" . | quote }}
  {{- end }}
  - --device={{ .Values.device }}
  - --tp={{ .Values.tp }}
  - --replicas={{ .Values.replicasPerServer }}
  {{- if include "truedraft.clustered" . }}
  - --ray-{{ .Values.kuberay.enabled | ternary "address" "head" }}=$(POD_IP):6379
  - --hosts={{ .Values.hostsPerServer }}
  {{- end }}
  - --host=0.0.0.0
  - --grpc-port=50051
  - --http-port=8000
  {{- if .Values.allowUnauthenticated }}
  - --allow-unauthenticated
  {{- else }}
  - --api-keys-file=/api-key/api-key
  {{- end }}
  {{- if .Values.secrets.tls }}
  - --tls-cert=/tls/tls.crt
  - --tls-key=/tls/tls.key
  {{- end }}
  - --drain-timeout={{ .Values.drainSeconds }}
  - --log-format={{ .Values.logFormat }}
  {{- range .Values.extraArgs }}
  {{- /* Helm reads numbers as floats, and would write a million as 1e+06. */}}
  - {{ kindIs "string" . | ternary . (toJson .) | quote }}
  {{- end }}
env:
  {{- include "truedraft.env" . | nindent 2 }}
  {{- range $variable, $pin := $pins }}
  - name: {{ $variable }}
    valueFrom:
      configMapKeyRef: {name: {{ include "truedraft.name" $ }}-revisions, key: {{ quote $pin.key }}}
  {{- end }}
ports:
  - {name: grpc, containerPort: 50051}
  - {name: http, containerPort: 8000}
{{- /*
The kubelet's gRPC probe cannot use TLS. /live answers from before the download starts and all
through a recovery, so neither has a deadline here.
*/}}
startupProbe:
  httpGet: {path: /live, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /live, port: http, scheme: {{ $scheme }}}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
  periodSeconds: 3
  timeoutSeconds: 5
  failureThreshold: 2
lifecycle:
  preStop:
    exec:
      command: [sleep, "5"]
resources:
  {{- .Values.kuberay.enabled | ternary .Values.kuberay.frontDoorResources .Values.resources | toYaml | nindent 2 }}
volumeMounts:
  {{- include "truedraft.mounts" . | nindent 2 }}
  {{- if not .Values.allowUnauthenticated }}
  - {name: api-key, mountPath: /api-key, readOnly: true}
  {{- end }}
  {{- if .Values.secrets.tls }}
  - {name: tls, mountPath: /tls, readOnly: true}
  {{- end }}
{{- end }}

{{/* Only with KubeRay. Otherwise the server starts a head itself. */}}
{{- define "truedraft.headContainer" -}}
name: head
{{ include "truedraft.container" . }}
command: [truedraft]
args:
  - head
  - --address=$(POD_IP):6379
  - --log-format={{ .Values.logFormat }}
env:
  {{- include "truedraft.env" . | nindent 2 }}
  - {name: SERVER_URL, value: "{{ include "truedraft.scheme" . }}://$(POD_IP):8000"}
ports:
  - {name: gcs-server, containerPort: 6379}
startupProbe:
  tcpSocket: {port: 6379}
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  tcpSocket: {port: 6379}
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  tcpSocket: {port: 6379}
  timeoutSeconds: 5
{{ include "truedraft.outliveServer" . }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
volumeMounts:
  {{- include "truedraft.mounts" . | nindent 2 }}
{{- end }}

{{- define "truedraft.workerContainer" -}}
{{- $name := include "truedraft.name" . -}}
{{- $server := printf "%s-ray.%s.svc" $name .Release.Namespace -}}
{{- if not .Values.kuberay.enabled }}
{{- $server = printf "%s-server-$(POD_INDEX).%s" $name $server }}
{{- end -}}
name: worker
{{ include "truedraft.container" . }}
command: [truedraft]
args:
  - worker
  - --ray-address={{ $server }}:6379
  - --address=$(POD_IP)
  - --log-format={{ .Values.logFormat }}
env:
  {{- include "truedraft.env" . | nindent 2 }}
  {{- if not .Values.kuberay.enabled }}
  - name: POD_INDEX
    valueFrom:
      fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
  {{- end }}
  - {name: SERVER_URL, value: "{{ include "truedraft.scheme" . }}://{{ $server }}:8000"}
{{- /* A server's pods are ready together, so that rollouts and evictions go a server at a time. */}}
readinessProbe:
  exec:
    command:
      - python
      - -c
      - |
        {{- .Files.Get "files/server_is_ready.py" | trim | nindent 8 }}
  periodSeconds: 5
  timeoutSeconds: 10
  failureThreshold: 2
{{- if .Values.kuberay.enabled }}
{{- /* A worker needs none, but KubeRay would add one for Ray's dashboard agent, which does not run. */}}
livenessProbe:
  exec:
    command: ["true"]
  periodSeconds: 3600
  timeoutSeconds: 60
{{- end }}
{{ include "truedraft.outliveServer" . }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
volumeMounts:
  {{- include "truedraft.mounts" . | nindent 2 }}
{{- end }}
