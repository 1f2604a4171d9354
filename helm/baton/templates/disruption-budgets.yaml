{{- if .Values.disruptionBudgets }}
{{- $replicas := dict }}
{{- range (include "baton.policies" . | fromJson).policies }}
  {{- $_ := set $replicas .worker_group (addf (get $replicas .worker_group | default 0) (mulf .replicas .gpu_share)) }}
{{- end }}
{{- range $group, $pods := $replicas }}
---
# One pod at a time, and never the last. A RayCluster has no scale, so this cannot be a share or maxUnavailable.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "baton.name" $ }}-{{ $group }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ max 1 (sub (ceil $pods) 1) }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "baton.podLabels" (list $ (printf "workers-%s" $group)) | nindent 6 }}
{{- end }}
{{- end }}
