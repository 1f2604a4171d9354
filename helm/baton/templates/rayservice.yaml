{{- $name := include "baton.name" . -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  excludeHeadPodFromServeSvc: true
  rayClusterDeletionDelaySeconds: {{ int .Values.rollout.drainSeconds }}
  serveService:
    metadata:
      name: {{ $name }}-serve-svc
    spec:
      type: {{ .Values.service.type }}
      ports:
        - {name: serve, port: 8000, protocol: TCP}
  serveConfigV2: |
    {{- include "baton.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    # KubeRay ignores `replicas` on a running RayService, so pods follow what Serve asks for.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      {{- include "baton.containerSecurity" . | nindent 6 }}
    {{- if .Values.redis.holdsRayState }}
    # With no storage namespace: during an upgrade, two clusters would share it.
    gcsFaultToleranceOptions:
      redisAddress: {{ include "baton.redisAddress" . | trimPrefix "redis://" }}
      {{- with include "baton.redisPassword" . }}
      redisPassword: {valueFrom: {secretKeyRef: {{ . }}}}
      {{- end }}
    {{- end }}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: "100000000"}
      template: {{- include "baton.rayPod" (list . "head" .Values.head) | nindent 8 }}
    workerGroupSpecs:
      - groupName: services
        replicas: 1
        minReplicas: 1
        maxReplicas: 2  # for a moment, while its node is drained
        resources: {baton-services: "1"}
        rayStartParams: {object-store-memory: "100000000"}
        template: {{- include "baton.rayPod" (list . "services" .Values.services) | nindent 10 }}
      {{- range $group, $settings := include "baton.groups" . | fromJson }}
      - groupName: {{ quote $group }}
        replicas: 0
        minReplicas: 0
        maxReplicas: {{ $settings.maxPods | default 32 }}
        resources: {baton-workers-{{ $group }}: "1"}
        rayStartParams: {object-store-memory: "100000000"}
        template: {{- include "baton.rayPod" (list $ (printf "workers-%s" $group) $settings) | nindent 10 }}
      {{- end }}
