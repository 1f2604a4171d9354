{{- $name := include "baton.name" . }}
{{- $labels := merge (deepCopy .Values.monitoring.labels) (include "baton.labels" . | fromYaml) }}
{{- $job := printf "job=\"%s-admin\",namespace=\"%s\"" $name .Release.Namespace }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ quote .Release.Name }}, app.kubernetes.io/component: admin}
  endpoints:
    - port: serve
      path: /admin/metrics
      interval: 15s
      authorization:
        credentials: {name: {{ include "baton.secretName" . | quote }}, key: read-token}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="baton"` $job | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  baton.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
