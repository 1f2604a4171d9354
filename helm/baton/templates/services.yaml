# One pod's proxy, so that Prometheus scrapes the whole service's metrics once.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}-admin
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  selector: {{- include "baton.podLabels" (list . "services") | nindent 4 }}
  ports:
    - {name: serve, port: 8000}
{{- with include "baton.bridges" . | fromJson }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" $ }}-bridges
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  type: {{ $.Values.service.bridgesType }}
  selector: {{- include "baton.podLabels" (list $ "services") | nindent 4 }}
  ports:
    {{- range $name, $bridge := . }}
    - {name: {{ $name }}, port: {{ $bridge.port }}}
    {{- end }}
{{- end }}
