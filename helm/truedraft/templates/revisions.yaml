{{- /*
Helm cannot ask the hub, so the first server to start writes each commit here. The chart sets no
data, and upgrades and rollbacks therefore leave it alone.
*/ -}}
{{- if include "truedraft.pins" . | fromJson }}
{{- $name := include "truedraft.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "truedraft.metadata" (dict "root" . "suffix" "revisions") | nindent 2 }}
{{- if not .Values.serviceAccountName }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "truedraft.metadata" (dict "root" .) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "truedraft.metadata" (dict "root" . "suffix" "revisions") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ $name }}-revisions]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "truedraft.metadata" (dict "root" . "suffix" "revisions") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-revisions}
subjects:
  - kind: ServiceAccount
    name: {{ .Values.serviceAccountName | default $name | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
