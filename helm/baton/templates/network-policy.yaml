{{- if .Values.networkPolicy.enabled }}
{{- $name := include "baton.name" . }}
{{- $ray := dict "baton-release" .Release.Name "baton-ray" "true" | toJson }}
# Only Ray's pods reach each other's inner ports, Redis and vLLM.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-inner
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {baton-release: {{ quote .Release.Name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {{ $ray }}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-outer
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector: {matchLabels: {{ $ray }}}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000}
        {{- range include "baton.bridges" . | fromJson }}
        - {port: {{ .port }}}
        {{- end }}
      {{- with .Values.networkPolicy.clients }}
      from: {{ append . (dict "podSelector" (dict "matchLabels" (dict "baton-release" $.Release.Name))) | toJson }}
      {{- end }}
    - ports: [{port: 8000}, {port: 8265}]
      from: {{ toJson .Values.networkPolicy.operator }}
{{- end }}
