{{- if .Values.autoscaler.enabled }}
{{- $name := include "troupe.name" . }}
{{- $series := .Values.autoscaler.selector | default (printf "namespace=%q,pod=~\"%s-front-.*\"" .Release.Namespace $name) }}
{{- if lt (int .Values.autoscaler.minReplicas) 1 }}{{ fail "autoscaler.minReplicas must be at least 1, since requests wait at workers" }}{{ end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}-worker
  labels: {{- include "troupe.roleLabels" (list . "worker") | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}-worker}
  minReplicaCount: {{ int .Values.autoscaler.minReplicas }}
  maxReplicaCount: {{ int .Values.autoscaler.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      # The delay says that there are too few workers or enough, and not how many. So they change one at a time.
      behavior:
        scaleUp:
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: {{ required "autoscaler.prometheus must be Prometheus's URL" .Values.autoscaler.prometheus | quote }}
        threshold: {{ quote .Values.autoscaler.queueDelaySeconds }}
        # By Little's law, the mean wait is the mean length of the queue over the rate of answers.
        query: >-
          max(avg_over_time(vllm:num_requests_waiting{ {{- $series -}} }[1m]))
          / clamp_min(sum(rate(vllm:request_success_total{ {{- $series -}} }[1m])), 0.01)
{{- end }}
