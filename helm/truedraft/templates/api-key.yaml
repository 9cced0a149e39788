{{- if not (or .Values.secrets.apiKey .Values.allowUnauthenticated) }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "truedraft.apiKeySecret" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "truedraft.metadata" (dict "root" . "suffix" "api-key") | nindent 2 }}
data:
  api-key: {{ dig "data" "api-key" (randAlphaNum 48 | b64enc) $installed }}
{{- end }}
