{{- if and .Values.secrets.existing .Values.hub.token }}
  {{- fail "hub.token: expected none, as the chart makes no Secret; use hub.existingSecret" }}
{{- end }}
{{- if not .Values.secrets.existing }}
{{- $name := include "baton.name" . }}
{{- $held := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  {{- range list "admin-token" "read-token" "redis-password" "lerobot-key" }}
  {{ . }}: {{ get $held . | default (randAlphaNum 43 | b64enc) }}
  {{- end }}
  zenoh-users: {{ get $held "zenoh-users" | default (printf "robot:%s\n" (randAlphaNum 43) | b64enc) }}
  zenoh.json5: {{ `{transport: {auth: {usrpwd: {dictionary_file: "/etc/baton/zenoh/zenoh-users"}}}}` | b64enc }}
  {{- with .Values.hub.token }}
  hub-token: {{ trim . | b64enc }}
  {{- end }}
{{- end }}
