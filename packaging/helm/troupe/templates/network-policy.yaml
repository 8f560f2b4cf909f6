{{- if .Values.networkPolicy.enabled }}
# Weights and tensor-parallel sums travel unencrypted, on ports that are chosen as they are needed.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "troupe.name" . }}
  labels: {{- include "troupe.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "troupe.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "troupe.labels" . | nindent 14 }}
    - ports: [{port: 8081}]
    - ports: [{port: 8000}, {port: 8001}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
