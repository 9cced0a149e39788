{{- define "truedraft.name" -}}
{{- contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- end }}

{{- define "truedraft.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "truedraft.labels" -}}
{{ include "truedraft.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes the root, and optionally a suffix for the name and more labels. */}}
{{- define "truedraft.metadata" -}}
name: {{ include "truedraft.name" .root }}{{ with .suffix }}-{{ . }}{{ end }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (include "truedraft.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* Not empty if a server's Ray cluster is open to other containers, which takes a token. */}}
{{- define "truedraft.clustered" -}}
{{- if or .Values.kuberay.enabled (gt (int .Values.hostsPerServer) 1) }}true{{ end -}}
{{- end }}

{{- define "truedraft.rayTokenSecret" -}}
{{- .Values.secrets.rayToken | default (printf "%s-ray-token" (include "truedraft.name" .)) -}}
{{- end }}

{{/* Empty for servers without a key. */}}
{{- define "truedraft.apiKeySecret" -}}
{{- if not .Values.allowUnauthenticated }}
{{- .Values.secrets.apiKey | default (printf "%s-api-key" (include "truedraft.name" .)) }}
{{- end }}
{{- end }}

{{/*
As JSON, the hub models whose revision is not a commit, by the variable that carries the commit to
the server. Each has the key under which the ConfigMap keeps it.
*/}}
{{- define "truedraft.pins" -}}
{{- $wanted := dict "MODEL_COMMIT" (dict "model" .Values.model "revision" .Values.revision) }}
{{- if not (has .Values.draft (list "auto" "mtp" "lookup" "self" "none")) }}
{{- $_ := set $wanted "DRAFT_COMMIT" (dict "model" .Values.draft "revision" .Values.draftRevision) }}
{{- end }}
{{- with .Values.lora }}
{{- $_ := set $wanted "LORA_COMMIT" (dict "model" . "revision" ($.Values.loraRevision | default "")) }}
{{- end }}
{{- $pins := dict }}
{{- range $variable, $pin := $wanted }}
{{- if not (or (regexMatch "^[/.~]" $pin.model) (regexMatch "^[0-9a-f]{40}$" $pin.revision)) }}
{{- $name := printf "%s@%s" $pin.model ($pin.revision | default "main") }}
{{- $key := printf "%s.%s" (regexReplaceAll "[^-\\w]" $name "_" | trunc 200) (sha256sum $name | trunc 8) }}
{{- $_ := set $pins $variable (set $pin "key" $key) }}
{{- end }}
{{- end }}
{{- toJson $pins }}
{{- end }}

{{- define "truedraft.scheme" -}}
{{- if .Values.secrets.tls }}https{{ else }}http{{ end -}}
{{- end }}

{{/* Not empty if each pod has a claim of its own for the cache. */}}
{{- define "truedraft.claimsCache" -}}
{{- if and .Values.cache.persistent (not .Values.cache.existingClaim) }}true{{ end -}}
{{- end }}
