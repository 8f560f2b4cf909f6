apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "troupe.name" . }}
  labels: {{- include "troupe.labels" . | nindent 4 }}
data:
  nodes.yaml: | {{- include "troupe.settings" . | nindent 4 }}
