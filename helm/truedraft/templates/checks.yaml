{{- /* What the schema cannot say, or not clearly. This file renders nothing. */ -}}
{{- $hosts := int .Values.hostsPerServer }}
{{- $monitoring := .Values.monitoring }}

{{- if not .Values.image.repository }}
  {{- fail "image.repository is required: no image is published, so build one from deploy/ and push it" }}
{{- end }}
{{- if not .Values.model }}
  {{- fail "model is required: give a hub id, or a folder that every pod has" }}
{{- end }}

{{- $name := include "truedraft.name" . }}
{{- /* A pod's revision label holds the StatefulSet's name and a hash, in 63 characters. */}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,40}$" $name) }}
  {{- fail (printf "%s cannot name the pods: choose a release name that starts with a letter, has no dots, and keeps it within 41 characters" $name) }}
{{- end }}

{{- if ne (toString .Values.tp) "auto" }}
  {{- $ranks := mul .Values.tp .Values.replicasPerServer }}
  {{- if lt $ranks $hosts }}
    {{- fail (printf "hostsPerServer is %d, but tp times replicasPerServer is only %d: each host needs a rank" $hosts $ranks) }}
  {{- end }}
{{- end }}
{{- $replicas := int .Values.replicasPerServer }}
{{- if and (lt $replicas $hosts) (mod $hosts $replicas) }}
  {{- fail (printf "hostsPerServer is %d, which %d replicas cannot share equally: a host would be idle" $hosts $replicas) }}
{{- end }}

{{- if and .Values.draftRevision (has .Values.draft (list "auto" "mtp" "lookup" "self" "none")) }}
  {{- fail (printf "draftRevision needs a drafter from the hub, and draft is %s" .Values.draft) }}
{{- end }}

{{- if and .Values.loraRevision (not .Values.lora) }}
  {{- fail "loraRevision needs an adapter, and lora is empty" }}
{{- end }}

{{- $owners := dict
  "--model" "model" "--revision" "revision" "--draft" "draft" "--draft-revision" "draftRevision"
  "--lora" "lora" "--lora-revision" "loraRevision"
  "--device" "device" "--log-format" "logFormat" "--tp" "tp" "--replicas" "replicasPerServer"
  "--hosts" "hostsPerServer" "--ray-head" "hostsPerServer" "--ray-address" "kuberay.enabled"
  "--api-key" "secrets.apiKey" "--tls-cert" "secrets.tls" "--tls-key" "secrets.tls"
  "--api-keys-file" "secrets.apiKey" "--allow-unauthenticated" "allowUnauthenticated"
  "--drain-timeout" "drainSeconds" "--host" "service" "--grpc-port" "service.grpcPort"
  "--http-port" "service.httpPort" "--port" "service.httpPort" }}
{{- range .Values.extraArgs }}
  {{- $flag := toString . | splitList "=" | first }}
  {{- with get $owners $flag }}
    {{- fail (printf "extraArgs cannot have %s: set the value %s instead" $flag .) }}
  {{- end }}
{{- end }}

{{- $owners = dict
  "TRUEDRAFT_API_KEY" "secrets.apiKey" "HF_TOKEN" "secrets.hubToken" "RAY_AUTH_TOKEN" "secrets.rayToken"
  "HF_HOME" "cache" }}
{{- range $variable := .Values.extraEnv }}
  {{- with get $owners $variable.name }}
    {{- fail (printf "extraEnv cannot have %s: set the value %s instead" $variable.name .) }}
  {{- end }}
{{- end }}

{{- range list "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" }}
  {{- if hasKey $.Values.podLabels . }}
    {{- fail (printf "podLabels cannot have %s: the chart selects its pods by it" .) }}
  {{- end }}
{{- end }}

{{- if and .Values.secrets.apiKey .Values.allowUnauthenticated }}
  {{- fail "allowUnauthenticated cannot go with secrets.apiKey: a server with a key asks for it" }}
{{- end }}
{{- if and .Values.secrets.rayToken (not (include "truedraft.clustered" .)) }}
  {{- fail "secrets.rayToken needs hostsPerServer above 1 or kuberay.enabled: a lone pod keeps Ray to itself" }}
{{- end }}

{{- if and .Values.cache.existingClaim (not .Values.cache.persistent) }}
  {{- fail "cache.existingClaim cannot go with cache.persistent=false" }}
{{- end }}
{{- if and .Values.cache.storageClass (not (include "truedraft.claimsCache" .)) }}
  {{- fail "cache.storageClass cannot go with cache.existingClaim or cache.persistent=false: the chart then makes no claim" }}
{{- end }}

{{- if eq (int .Values.service.grpcPort) (int .Values.service.httpPort) }}
  {{- fail "service.grpcPort and service.httpPort must differ" }}
{{- end }}
{{- if and .Values.networkPolicy.clients (not .Values.networkPolicy.enabled) }}
  {{- fail "networkPolicy.clients needs networkPolicy.enabled" }}
{{- end }}

{{- if and .Values.disruptionBudget.enabled (gt $hosts 1) (gt (int .Values.disruptionBudget.maxUnavailable) 1) }}
  {{- fail "disruptionBudget.maxUnavailable must be 0 or 1 with hostsPerServer above 1: Kubernetes counts pods, not servers" }}
{{- end }}

{{- if $monitoring.serviceMonitor.enabled }}
  {{- if and .Values.secrets.tls (not $monitoring.serviceMonitor.tlsConfig) }}
    {{- fail "monitoring.serviceMonitor.tlsConfig is required with secrets.tls: Prometheus calls pods by address, so give it a ca and a serverName" }}
  {{- end }}
  {{- if and $monitoring.serviceMonitor.tlsConfig (not .Values.secrets.tls) }}
    {{- fail "monitoring.serviceMonitor.tlsConfig needs secrets.tls" }}
  {{- end }}
{{- else if $monitoring.prometheusRule.enabled }}
  {{- fail "monitoring.prometheusRule needs monitoring.serviceMonitor: the rules select the labels that it gives" }}
{{- end }}

{{- if .Values.kuberay.enabled }}
  {{- if gt (int .Values.servers) 1 }}
    {{- fail "servers must be 1 with kuberay.enabled: KubeRay would replace them all at once, so install a release for each" }}
  {{- end }}
  {{- if include "truedraft.claimsCache" . }}
    {{- fail "kuberay.enabled needs cache.existingClaim or cache.persistent=false: a RayCluster's pods cannot keep claims of their own" }}
  {{- end }}
{{- end }}
