{{- with .Values.ingress }}
{{- if .enabled }}
{{- $seconds := int .socketTimeoutSeconds | toString }}
{{- $usual := dict
  "nginx.ingress.kubernetes.io/proxy-read-timeout" $seconds
  "nginx.ingress.kubernetes.io/proxy-send-timeout" $seconds
  "nginx.ingress.kubernetes.io/proxy-body-size" "256m"
  "haproxy.org/timeout-tunnel" (printf "%ss" $seconds) }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "baton.name" $ }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
  annotations: {{ merge (deepCopy .annotations) $usual | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ required "ingress.host: expected a name, got nothing" .host | quote }}]
      secretName: {{ required "ingress.tlsSecret: expected a Secret's name, as keys must not travel in the clear" .tlsSecret | quote }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "baton.name" $ }}-serve-svc, port: {number: 8000}}
{{- end }}
{{- end }}
