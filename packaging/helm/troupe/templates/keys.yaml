{{- if not .Values.keysSecret }}
{{- $name := printf "%s-keys" (include "troupe.name" .) }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  labels: {{- include "troupe.labels" . | nindent 4 }}
data:
  {{- /* An upgrade keeps them, or new Pods could not talk to old ones. The authority's key is thrown away. */}}
  {{- with lookup "v1" "Secret" .Release.Namespace $name }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $authority := genCA "Troupe cluster" 7300 }}
  {{- $node := genSignedCert "Troupe node" nil nil 7300 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $node.Cert }}
  tls.key: {{ b64enc $node.Key }}
  {{- end }}
{{- end }}
