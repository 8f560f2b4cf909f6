apiVersion: v1
kind: Service
metadata:
  name: {{ include "troupe.name" . }}
  labels: {{- include "troupe.roleLabels" (list . "front") | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "troupe.roleLabels" (list . "front") | nindent 4 }}
  ports:
    - name: {{ empty .Values.httpsSecret | ternary "http" "https" }}
      port: {{ int .Values.service.port }}
      targetPort: http
    {{- with .Values.service.grpcPort }}
    - {name: grpc, port: {{ int . }}, targetPort: 8001}
    {{- end }}
