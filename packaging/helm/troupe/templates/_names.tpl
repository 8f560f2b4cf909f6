{{/* Short enough for a Pod's name to be a node's, which has up to 63 characters. */}}
{{- define "troupe.name" -}}
{{- $name := contains "troupe" .Release.Name | ternary .Release.Name (printf "%s-troupe" .Release.Name) -}}
{{- if gt (len $name) 39 -}}
{{- $name = printf "%s-%s" (trunc 32 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- replace "." "-" $name -}}
{{- end -}}

{{- define "troupe.labels" -}}
app.kubernetes.io/name: troupe
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end -}}

{{/* Takes a list of the root and a role: head, front or worker. */}}
{{- define "troupe.roleLabels" -}}
{{ include "troupe.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}
