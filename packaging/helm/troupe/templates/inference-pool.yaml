{{- if .Values.inferencePool.enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "troupe.name" . }}
  labels: {{- include "troupe.roleLabels" (list . "front") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "troupe.roleLabels" (list . "front") | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: {{ required "inferencePool.endpointPicker must name the picker's Service" .Values.inferencePool.endpointPicker | quote }}
    port: {number: {{ int .Values.inferencePool.endpointPickerPort }}}
    # Any front reaches every worker, so a request needs no picker.
    failureMode: FailOpen
{{- end }}
