{{- range $policy, $settings := (include "baton.policies" . | fromJson).policies }}
{{- if $settings.vllm }}
{{- $name := include "baton.vllmName" (list $ $policy) }}
{{- $labels := include "baton.podLabels" (list $ $name) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8001}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  strategy: {type: Recreate}  # on the one GPU
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "baton.podSpec" (list $ $.Values.vllm) | nindent 6 }}
      automountServiceAccountToken: false
      initContainers:
        - name: export
          {{- include "baton.image" $ | nindent 10 }}
          {{- include "baton.containerSecurity" $ | nindent 10 }}
          command: [sh, -c, 'rm -rf /work/backbone && baton export-backbone "$@" --out /work/backbone > /work/serve', export]
          args:
            - {{ quote $settings.checkpoint }}
            {{- with $settings.embodiment }}
            - --embodiment={{ . }}
            {{- end }}
            {{- with $settings.camera_size }}
            - --camera-size={{ join "x" . }}
            {{- end }}
          env: {{- include "baton.hubEnv" $ | nindent 12 }}
          resources: {requests: {{ pick $.Values.vllm.resources.requests "cpu" "memory" | toJson }}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: work, mountPath: /work}
      containers:
        - name: vllm
          image: {{ quote $.Values.vllm.image }}
          {{- include "baton.containerSecurity" $ | nindent 10 }}
          command: [sh, -c, 'eval "exec $(cat /work/serve) --host 0.0.0.0 \"\$@\""', vllm]
          args: {{ toJson $.Values.vllm.extraArgs }}
          env:
            - {name: HOME, value: /work}
            - {name: USER, value: vllm}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          ports:
            - {name: http, containerPort: 8001}
          resources: {{ toJson $.Values.vllm.resources }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        {{- include "baton.cacheVolume" $ | nindent 8 }}
        - {name: work, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
{{- end }}
{{- end }}
