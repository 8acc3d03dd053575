{{- define "sandyard.labels" -}}
app.kubernetes.io/name: sandyard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sandyard.metadata" -}}
name: {{ .Release.Name | quote }}
labels: {{- include "sandyard.labels" . | nindent 2 }}
{{- end }}

{{- define "sandyard.sandboxNamespace" -}}
{{ .Values.sandboxes.namespace | default (printf "%s-sandboxes" .Release.Name) }}
{{- end }}

{{- define "sandyard.image" -}}
{{ required "set `image` to the server's image; docs/deployment.md says how to build it" .Values.image }}
{{- end }}

{{- define "sandyard.config" -}}
{{- $peer := dict
  "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace))
  "podSelector" (dict "matchLabels" (include "sandyard.labels" . | fromYaml)) }}
{{- $provider := dict
  "namespace" (include "sandyard.sandboxNamespace" .)
  "server_peers" (list $peer)
  "pull_secrets" .Values.pullSecrets }}
{{- if eq .Values.sandboxes.guestDelivery "initContainer" }}
{{- $_ := set $provider "guest_image" (include "sandyard.image" .) }}
{{- end }}
{{- $config := dict "listen" "[::]:7443" "providers" (dict "kubernetes" $provider) }}
{{- $ingress := dict "listen" "0.0.0.0:7444" }}
{{- $scheme := "https" }}
{{- if .Values.tlsSecret }}
{{- $_ := set $config "tls" (dict "certificate" "/etc/sandyard-tls/tls.crt" "key" "/etc/sandyard-tls/tls.key") }}
{{- $_ := merge $ingress (dict "tls_certificate" $config.tls.certificate "tls_key" $config.tls.key) }}
{{- else if .Values.insecure }}
{{- $_ := set $config "insecure" true }}
{{- $_ := set $ingress "allow_plaintext" true }}
{{- $scheme = "http" }}
{{- else }}
{{- fail "set `tlsSecret`, or `insecure=true` to serve plain text inside the cluster" }}
{{- end }}
{{- $_ := set $ingress "public_url" (printf "%s://%s.%s.svc:7444" $scheme .Release.Name .Release.Namespace) }}
{{- $_ := set $config "ingress" $ingress }}
{{- mergeOverwrite $config (deepCopy .Values.config) | toToml }}
{{- end }}

{{/* The kubelet's gRPC probe cannot speak TLS. */}}
{{- define "sandyard.probe" -}}
{{- if .Values.tlsSecret -}}
exec: {command: [sandyard-health]}
{{- else -}}
grpc: {port: 7443}
{{- end }}
timeoutSeconds: 10
{{- end }}
