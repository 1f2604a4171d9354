{{- define "baton.redisAddress" -}}
{{- $external := .Values.redis.external -}}
{{- if $external.host -}}
{{ ternary "rediss" "redis" $external.tls }}://{{ $external.host }}:{{ $external.port }}
{{- else -}}
redis://{{ include "baton.name" . }}-redis:6379
{{- end -}}
{{- end -}}

{{/* JSON of a secretKeyRef, or of nothing. */}}
{{- define "baton.redisPassword" -}}
{{- $external := .Values.redis.external -}}
{{- if not $external.host -}}
{{ toJson (dict "name" (include "baton.secretName" .) "key" "redis-password") }}
{{- else if $external.passwordSecret -}}
{{ toJson (dict "name" $external.passwordSecret "key" "password") }}
{{- end -}}
{{- end -}}

{{/* Takes (list $ role settings). Nothing here may depend on the policies or bridges, or changing those would rebuild the cluster. */}}
{{- define "baton.rayPod" -}}
{{- $ := index . 0 }}{{ $role := index . 1 }}{{ $settings := index . 2 -}}
{{- $secret := include "baton.secretName" $ }}{{ $ca := $.Values.redis.external.caSecret -}}
metadata:
  labels:
    {{- include "baton.podLabels" (list $ $role) | nindent 4 }}
    baton-ray: "true"
spec:
  {{- include "baton.podSpec" (list $ $settings) | nindent 2 }}
  automountServiceAccountToken: {{ eq $role "head" }}  # for the autoscaler
  terminationGracePeriodSeconds: {{ add $.Values.podDrainSeconds 30 }}
  containers:
    - name: ray
      {{- include "baton.image" $ | nindent 6 }}
      {{- include "baton.containerSecurity" $ | nindent 6 }}
      resources: {{ toJson $settings.resources }}
      ports:
        - {name: serve, containerPort: 8000}
        {{- if eq $role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
      startupProbe:
        httpGet: {path: /api/healthz, port: 52365}
        periodSeconds: 5
        failureThreshold: 120
      livenessProbe:
        httpGet: {path: /api/healthz, port: 52365}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 120  # a worker goes on serving while the head is replaced
      readinessProbe:
        {{- if eq $role "head" }}
        httpGet: {path: /api/healthz, port: 52365}
        {{- else }}
        httpGet: {path: /-/healthz, port: 8000}  # only a pod with a replica has a proxy
        {{- end }}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 2
      env:
        - {name: BATON_HOST, value: 0.0.0.0}
        - {name: BATON_LOG_FILE, value: /proc/1/fd/1}
        - {name: BATON_LOG_LEVEL, value: {{ $.Values.logLevel }}}
        - name: BATON_REDIS
          value: {{ include "baton.redisAddress" $ }}/0{{ if $ca }}?ssl_ca_certs=/etc/baton/redis/ca.crt{{ end }}
        {{- with include "baton.redisPassword" $ }}
        - {name: BATON_REDIS_PASSWORD, valueFrom: {secretKeyRef: {{ . }}}}
        {{- end }}
        {{- if and $.Values.redis.external.host $.Values.redis.external.tls }}
        - {name: RAY_REDIS_CA_CERT, value: {{ ternary "/etc/baton/redis/ca.crt" "/etc/ssl/certs/ca-certificates.crt" (not (empty $ca)) }}}
        {{- end }}
        {{- include "baton.secretEnv" (list "BATON_ADMIN_TOKEN" $secret "admin-token") | nindent 8 }}
        {{- include "baton.secretEnv" (list "BATON_READ_TOKEN" $secret "read-token") | nindent 8 }}
        {{- include "baton.secretEnv" (list "BATON_LEROBOT_KEY" $secret "lerobot-key" true) | nindent 8 }}
        {{- include "baton.hubEnv" $ | nindent 8 }}
        - {name: RAY_SERVE_HAPROXY_BINARY_PATH, value: /usr/local/bin/baton-haproxy}
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ int $.Values.podDrainSeconds | quote }}}
        {{- range $name, $value := $.Files.Get "files/ray-environment.yaml" | fromYaml }}
        - {name: {{ $name }}, value: {{ quote $value }}}
        {{- end }}
        {{- range $.Values.extraEnv }}
        - {{ toJson . }}
        {{- end }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        {{- if $ca }}
        - {name: redis-ca, mountPath: /etc/baton/redis, readOnly: true}
        {{- end }}
        {{- if eq $role "services" }}
        - {name: zenoh, mountPath: /etc/baton/zenoh, readOnly: true}
        {{- end }}
  volumes:
    {{- include "baton.cacheVolume" $ | nindent 4 }}
    {{- if $ca }}
    - {name: redis-ca, secret: {secretName: {{ quote $ca }}}}
    {{- end }}
    {{- if eq $role "services" }}
    - name: zenoh
      secret:
        secretName: {{ quote $secret }}
        optional: true
        items:
          - {key: zenoh.json5, path: zenoh.json5}
          - {key: zenoh-users, path: zenoh-users}
    {{- end }}
{{- end -}}
