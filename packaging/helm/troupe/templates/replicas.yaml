{{- if lt (int .Values.fronts.replicas) 1 }}{{ fail "fronts.replicas must be at least 1" }}{{ end }}
{{- range $role, $own := dict "front" .Values.fronts "worker" .Values.workers }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "troupe.name" $ }}-{{ $role }}
  labels: {{- include "troupe.roleLabels" (list $ $role) | nindent 4 }}
spec:
  {{- if not (and (eq $role "worker") $.Values.autoscaler.enabled) }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startSeconds 60 }}
  strategy:
    rollingUpdate: {{ toJson $own.rollingUpdate }}
  selector:
    matchLabels: {{- include "troupe.roleLabels" (list $ $role) | nindent 6 }}
  template: {{- include "troupe.pod" (list $ $role) | nindent 4 }}
{{- end }}
