{{- $namespace := include "sandyard.sandboxNamespace" . }}
{{- if eq $namespace .Release.Namespace }}
{{- fail "sandboxes.namespace must differ from the release's: whoever makes pods there can read its secrets" }}
{{- end }}
{{- if .Values.sandboxes.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace | quote }}
  labels:
    {{- include "sandyard.labels" . | nindent 4 }}
    pod-security.kubernetes.io/enforce: baseline
---
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "sandyard.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "sandyard.metadata" . | nindent 2 }}
  namespace: {{ $namespace | quote }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, get, update]
  {{- if eq .Values.sandboxes.guestDelivery "configMap" }}
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, get]
  {{- end }}
  {{- if eq (dig "providers" "kubernetes" "reach" "" .Values.config) "relay" }}
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "sandyard.metadata" . | nindent 2 }}
  namespace: {{ $namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}}
