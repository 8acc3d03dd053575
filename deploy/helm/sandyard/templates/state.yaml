apiVersion: v1
kind: ConfigMap
metadata: {{- include "sandyard.metadata" . | nindent 2 }}
data:
  config.toml: {{ include "sandyard.config" . | quote }}
{{- if not .Values.tokenSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace .Release.Name }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "sandyard.metadata" . | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 40 | b64enc) $earlier | quote }}
{{- end }}
{{- if not .Values.state.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "sandyard.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ .Values.state.size | quote }}}}
  {{- with .Values.state.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
{{- end }}
