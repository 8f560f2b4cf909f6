{{- define "troupe.gpus" -}}
{{- $group := .Values.settings.tensor_parallel | default 1 | int -}}
{{- $gpus := kindIs "invalid" .Values.workers.gpus | ternary $group .Values.workers.gpus | int -}}
{{- if mod $gpus $group -}}
{{- fail "workers.gpus must be a multiple of settings.tensor_parallel" -}}
{{- end -}}
{{- $gpus -}}
{{- end -}}

{{/* The text of nodes.yaml. A Deployment's Pods are replicas of one entry. */}}
{{- define "troupe.settings" -}}
{{- $name := include "troupe.name" . -}}
{{- $settings := deepCopy .Values.settings -}}
{{- $_ := required "settings.model must be a hub id, or a folder in one of `volumes`" $settings.model -}}
{{- range list "nodes" "http" "grpc" "state_dir" "autoscale" -}}
{{- if hasKey $settings . -}}
{{- fail (printf "settings.%s is the chart's to set; see its values.yaml" .) -}}
{{- end -}}
{{- end -}}

{{- /* With `auto`, a Pod that can't see its GPUs would serve on the CPU. */ -}}
{{- $devices := list -}}
{{- range include "troupe.gpus" . | int | until -}}
{{- $devices = append $devices (printf "cuda:%d" .) -}}
{{- else -}}
{{- range $settings.tensor_parallel | default 1 | int | until -}}
{{- $devices = append $devices "cpu" -}}
{{- end -}}
{{- end -}}

{{- $heads := int .Values.heads.replicas -}}
{{- if or (lt $heads 1) (and (gt $heads 1) (not $settings.etcd)) -}}
{{- fail "heads.replicas must be 1, or more with settings.etcd" -}}
{{- end -}}
{{- $nodes := list -}}
{{- range until $heads -}}
{{- $pod := printf "%s-head-%d" $name . -}}
{{- $host := printf "%s.%s-heads.%s.svc" $pod $name $.Release.Namespace -}}
{{- $node := dict "name" $pod "host" $host "port" 7000 "http" "0.0.0.0:8000" "devices" list -}}
{{- if $settings.etcd -}}
{{- /* The leader keeps port 7000, so that Pods from before the move to etcd still find it. */ -}}
{{- $_ = mergeOverwrite $node (dict "head" true "head_port" 7000 "port" 7001) -}}
{{- end -}}
{{- $nodes = append $nodes (merge $node ($.Values.heads.node | default dict)) -}}
{{- end -}}
{{- $front := dict "name" "front" "http" "0.0.0.0:8000" "devices" list -}}
{{- if .Values.service.grpcPort -}}
{{- $_ = set $front "grpc" "0.0.0.0:8001" -}}
{{- end -}}
{{- $nodes = append $nodes (merge $front (.Values.fronts.node | default dict)) -}}
{{- $nodes = append $nodes (merge (dict "name" "worker" "devices" $devices) (.Values.workers.node | default dict)) -}}

{{- $_ = merge $settings (dict "nodes" $nodes "state_dir" "/var/lib/troupe/state") -}}
{{- if .Values.apiKeySecret -}}
{{- $_ = set $settings "api_key_env" "TROUPE_API_KEY" -}}
{{- end -}}
{{- if .Values.httpsSecret -}}
{{- $_ = set $settings "https" (dict "certificate" "/etc/troupe-https/tls.crt" "key" "/etc/troupe-https/tls.key") -}}
{{- end -}}
{{- if $settings.etcd -}}
{{- $_ = merge $settings (dict "etcd_prefix" (printf "/troupe/%s/%s/" .Release.Namespace $name)) -}}
{{- end -}}
{{- if .Values.etcdSecret -}}
{{- $_ = set $settings "etcd_tls" (dict "authority" "/etc/troupe-etcd/ca.crt" "certificate" "/etc/troupe-etcd/tls.crt" "key" "/etc/troupe-etcd/tls.key") -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end -}}

{{/* Of the settings that a role takes up only when it starts. A running node follows the others in its file. */}}
{{- define "troupe.restartChecksum" -}}
{{- $role := last . -}}
{{- $settings := include "troupe.settings" (first .) | fromYaml -}}
{{- $nodes := list -}}
{{- range $settings.nodes -}}
{{- if or .host (eq .name $role) -}}
{{- $nodes = append $nodes . -}}
{{- end -}}
{{- end -}}
{{- $fixed := omit $settings "nodes" "adapters" "adapter_dirs" "api_key" "tenants" "limits" "allowed_origins" "generation_config" "reasoning" "logprobs_mode" "other_names" "root_path" "chat_template_kwargs" "log_level" -}}
{{- list $fixed $nodes | toJson | sha256sum -}}
{{- end -}}
