apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sandyard.metadata" . | nindent 2 }}
spec:
  # One server at a time owns the state.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "sandyard.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "sandyard.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "sandyard.config" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      # A Service named `sandyard` would set variables that read as the server's settings.
      enableServiceLinks: false
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets:
        {{- range .Values.pullSecrets }}
        - name: {{ . | quote }}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: {{ include "sandyard.image" . | quote }}
          imagePullPolicy: IfNotPresent
          args: [serve, --config, /etc/sandyard/config.toml]
          env:
            - name: SANDYARD_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ .Values.tokenSecret | default .Release.Name | quote }}, key: token}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7443}
            - {name: ingress, containerPort: 7444}
          startupProbe: {{- include "sandyard.probe" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe: {{- include "sandyard.probe" . | nindent 12 }}
          livenessProbe: {{- include "sandyard.probe" . | nindent 12 }}
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sandyard}
            - {name: config, mountPath: /etc/sandyard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/sandyard-tls, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: {{ .Values.state.existingClaim | default .Release.Name | quote }}}
        - name: config
          configMap: {name: {{ .Release.Name | quote }}}
        - name: tmp
          emptyDir: {}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ . | quote }}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "sandyard.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.serviceType }}
  selector: {{- include "sandyard.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7443, targetPort: grpc}
    - {name: ingress, port: 7444, targetPort: ingress}
