{{- range list "head" "front" "worker" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "troupe.name" $ }}-{{ . }}
  labels: {{- include "troupe.roleLabels" (list $ .) | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "troupe.roleLabels" (list $ .) | nindent 6 }}
{{- end }}
