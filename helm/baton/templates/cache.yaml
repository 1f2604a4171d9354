{{- if and .Values.modelCache.create (not .Values.modelCache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "baton.name" . }}-cache
  labels: {{- include "baton.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # it may hold the only copy of a checkpoint
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: {{ .Values.modelCache.size }}}}
  {{- with .Values.modelCache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
