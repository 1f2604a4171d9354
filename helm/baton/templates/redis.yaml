{{- if not .Values.redis.external.host }}
{{- $name := printf "%s-redis" (include "baton.name" .) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  selector: {{- include "baton.podLabels" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "baton.podLabels" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.podLabels" (list . "redis") | nindent 8 }}
    spec:
      {{- include "baton.podSpec" (list . dict) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          {{- include "baton.containerSecurity" . | nindent 10 }}
          command: [redis-server]
          args: [--dir, /data, --appendonly, "yes", --appendfsync, everysec, --save, "", --requirepass, $(REDISCLI_AUTH)]
          env:
            - {name: REDISCLI_AUTH, valueFrom: {secretKeyRef: {{ include "baton.redisPassword" . }}}}
          ports:
            - {name: redis, containerPort: 6379}
          resources: {{ toJson .Values.redis.resources }}
          readinessProbe:
            exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}  # it answers no ping while it reads its log
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.redis.size }}}}
        {{- with .Values.redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- end }}
