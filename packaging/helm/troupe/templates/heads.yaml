{{- $name := include "troupe.name" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-head
  labels: {{- include "troupe.roleLabels" (list . "head") | nindent 4 }}
spec:
  serviceName: {{ $name }}-heads
  replicas: {{ int .Values.heads.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "troupe.roleLabels" (list . "head") | nindent 6 }}
  template: {{- include "troupe.pod" (list . "head") | nindent 4 }}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.heads.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ quote .Values.heads.storage }}}}
---
# Gives each head its DNS name. A head is ready only once a worker has joined it, so the name comes first.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-heads
  labels: {{- include "troupe.roleLabels" (list . "head") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "troupe.roleLabels" (list . "head") | nindent 4 }}
  ports:
    - {name: leader, port: 7000}
    - {name: actors, port: 7001}
