{{/* A Pod's template. Takes a list of the root and a role. */}}
{{- define "troupe.pod" -}}
{{- $root := first . -}}
{{- $role := last . -}}
{{- $values := $root.Values -}}
{{- $own := get $values (printf "%ss" $role) -}}
{{- $name := include "troupe.name" $root -}}
{{- $gpus := eq $role "worker" | ternary (include "troupe.gpus" $root) "0" | int -}}
{{- $resources := deepCopy ($own.resources | default dict) -}}
{{- if $gpus -}}
{{- $_ := merge $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) -}}
{{- end -}}
{{- $grace := toString $values.settings.grace | trimSuffix "s" -}}
{{- if not (regexMatch "^[0-9]+$" $grace) -}}
{{- fail "settings.grace must be a whole number of seconds" -}}
{{- end -}}
metadata:
  labels:
    {{- include "troupe.roleLabels" . | nindent 4 }}
    {{- with $own.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    checksum/settings: {{ include "troupe.restartChecksum" . | quote }}
    {{- if eq $role "front" }}
    prometheus.io/scrape: "true"
    prometheus.io/port: "8000"
    prometheus.io/scheme: {{ empty $values.httpsSecret | ternary "http" "https" }}
    {{- end }}
    {{- with $own.annotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $spec := include "troupe.podDefaults" . | fromYaml }}
  {{- $_ := set $spec "terminationGracePeriodSeconds" (add $grace ($own.leaveSeconds | default 0) 15) }}
  {{- mergeOverwrite $spec (deepCopy ($own.pod | default dict)) | toYaml | nindent 2 }}
  containers:
    - name: troupe
      image: {{ required "image must name an image built from packaging/Containerfile" $values.image | quote }}
      imagePullPolicy: {{ $values.imagePullPolicy }}
      command: [cluster, run, /etc/troupe/nodes.yaml]
      args:
        - --node={{ eq $role "head" | ternary "$(POD_NAME)" $role }}
        - --name=$(POD_NAME)
        - --host=$(POD_IP)
        - --keys=/etc/troupe-keys
        - --probes=0.0.0.0:8081
      env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: HOME, value: /var/lib/troupe}
        {{- with $values.apiKeySecret }}
        - {name: TROUPE_API_KEY, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: api-key}}}
        {{- end }}
        {{- with $values.env }}{{ toYaml . | nindent 8 }}{{ end }}
      envFrom: {{ toJson $values.envFrom }}
      ports:
        - {name: probes, containerPort: 8081}
        {{- if ne $role "worker" }}
        - {name: http, containerPort: 8000}
        {{- end }}
      startupProbe:
        httpGet: {path: /health/started, port: probes}
        periodSeconds: 2
        failureThreshold: {{ div $values.startSeconds 2 | max 1 }}
      readinessProbe:
        httpGet: {path: /health/ready, port: probes}
        periodSeconds: 2
        timeoutSeconds: 2
      livenessProbe:
        httpGet: {path: /health/live, port: probes}
        timeoutSeconds: 5
      {{- with $own.leaveSeconds }}
      lifecycle:
        preStop: {sleep: {seconds: {{ int . }}}}
      {{- end }}
      resources: {{ toJson $resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: settings, mountPath: /etc/troupe, readOnly: true}
        - {name: keys, mountPath: /etc/troupe-keys, readOnly: true}
        - {name: home, mountPath: /var/lib/troupe}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        {{- if and $values.httpsSecret (ne $role "worker") }}
        - {name: https, mountPath: /etc/troupe-https, readOnly: true}
        {{- end }}
        {{- if and $values.etcdSecret (eq $role "head") }}
        - {name: etcd, mountPath: /etc/troupe-etcd, readOnly: true}
        {{- end }}
        {{- with $values.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - {name: settings, configMap: {name: {{ $name }}}}
    - {name: keys, secret: {secretName: {{ $values.keysSecret | default (printf "%s-keys" $name) | quote }}, defaultMode: 288}}
    {{- if ne $role "head" }}
    - {name: home, emptyDir: {}}
    {{- end }}
    - {name: tmp, emptyDir: {}}
    # NCCL needs more than the 64 MiB that a container has there.
    - {name: shm, emptyDir: {medium: Memory}}
    {{- if and $values.httpsSecret (ne $role "worker") }}
    - {name: https, secret: {secretName: {{ quote $values.httpsSecret }}, defaultMode: 288}}
    {{- end }}
    {{- if and $values.etcdSecret (eq $role "head") }}
    - {name: etcd, secret: {secretName: {{ quote $values.etcdSecret }}, defaultMode: 288}}
    {{- end }}
    {{- with $values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}

{{/* What a role's `pod` may override. */}}
{{- define "troupe.podDefaults" -}}
{{- $values := (first .).Values -}}
enableServiceLinks: false
automountServiceAccountToken: false
{{- with $values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- if ne (last .) "worker" }}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- include "troupe.roleLabels" . | nindent 14 }}
{{- end }}
{{- end -}}
