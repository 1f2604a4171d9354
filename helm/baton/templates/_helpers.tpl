{{/* KubeRay adds to this name, and cuts what is then too long. */}}
{{- define "baton.name" -}}
{{- ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{- define "baton.labels" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes (list $ role). KubeRay has its own use for the usual labels, and a version here would rebuild the cluster. */}}
{{- define "baton.podLabels" -}}
baton-release: {{ (first .).Release.Name | quote }}
baton-role: {{ last . | quote }}
{{- end -}}

{{- define "baton.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (toString (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "baton.secretName" -}}
{{- .Values.secrets.existing | default (include "baton.name" .) -}}
{{- end -}}

{{/* Takes (list variable secret key), and then `true` if it may be missing. */}}
{{- define "baton.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}, optional: {{ eq (len .) 4 }}}
{{- end -}}

{{/* Takes (list $ settings), where the settings may have a nodeSelector and tolerations. */}}
{{- define "baton.podSpec" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
enableServiceLinks: false  # a Service named baton would set BATON_PORT
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with (last .).nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with (last .).tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "baton.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end -}}

{{- define "baton.cacheVolume" -}}
- name: cache
  {{- if or .Values.modelCache.existingClaim .Values.modelCache.create }}
  persistentVolumeClaim:
    claimName: {{ .Values.modelCache.existingClaim | default (printf "%s-cache" (include "baton.name" .)) | quote }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end -}}

{{- define "baton.hubEnv" -}}
{{- if .Values.hub.existingSecret -}}
{{ include "baton.secretEnv" (list "HF_TOKEN" .Values.hub.existingSecret "token") }}
{{- else -}}
{{ include "baton.secretEnv" (list "HF_TOKEN" (include "baton.secretName" .) "hub-token" true) }}
{{- end }}
{{- end -}}

{{/* JSON of the worker groups that were not set to null. */}}
{{- define "baton.groups" -}}
{{- $groups := dict -}}
{{- range $name, $group := .Values.workerGroups }}{{ if $group }}{{ $_ := set $groups $name $group }}{{ end }}{{ end -}}
{{- toJson $groups -}}
{{- end -}}

{{/* JSON of `names`, with the default first, and of `policies`, with what the chart needs filled in. */}}
{{- define "baton.policies" -}}
{{- $groups := keys (include "baton.groups" . | fromJson) | sortAlpha -}}
{{- $policies := deepCopy (.Values.policies | default (dict "demo" (dict "checkpoint" "demo"))) -}}
{{- $names := keys $policies | sortAlpha -}}
{{- $default := .Values.defaultPolicy | default (ternary (first $names) "" (eq (len $names) 1)) -}}
{{- if not (has $default $names) -}}
  {{- fail (printf "defaultPolicy: expected one of %v, got %q" $names $default) -}}
{{- end -}}
{{- range $name, $policy := $policies -}}
  {{- $group := $policy.worker_group | default (ternary (first $groups) "" (eq (len $groups) 1)) -}}
  {{- if not (has $group $groups) -}}
    {{- fail (printf "policies.%s.worker_group: expected one of %v, got %q" $name $groups $group) -}}
  {{- end -}}
  {{- $least := $policy.replicas | default 1 | int -}}
  {{- $most := $policy.max_replicas | default $least | int -}}
  {{- if lt $most $least -}}
    {{- fail (printf "policies.%s.max_replicas: expected at least %d, got %d" $name $least $most) -}}
  {{- end -}}
  {{- $_ := merge $policy (dict "worker_group" $group "replicas" $least "max_replicas" $most "gpu_share" 1 "threads" 4) -}}
{{- end -}}
{{- toJson (dict "names" (prepend (without $names $default) $default) "policies" $policies) -}}
{{- end -}}

{{/* JSON of each bridge that is on, with its policy and port. */}}
{{- define "baton.bridges" -}}
{{- $served := include "baton.policies" . | fromJson -}}
{{- $bridges := dict -}}
{{- range $name, $given := .Values.bridges -}}
  {{- $usual := dict "policy" (first $served.names) "port" (get (dict "groot" 5555 "lerobot" 7447) $name) -}}
  {{- $bridge := merge (deepCopy ($given | default dict)) $usual -}}
  {{- if not (has $bridge.policy $served.names) -}}
    {{- fail (printf "bridges.%s.policy: expected one of %v, got %q" $name $served.names $bridge.policy) -}}
  {{- end -}}
  {{- if eq $name "lerobot" }}{{ $_ := set $bridge "zenoh_config" "/etc/baton/zenoh/zenoh.json5" }}{{ end -}}
  {{- $_ := set $bridges $name $bridge -}}
{{- end -}}
{{- toJson $bridges -}}
{{- end -}}

{{/* Takes (list $ policy's name). */}}
{{- define "baton.vllmName" -}}
{{- printf "%s-vllm-%s" (include "baton.name" (first .)) (last . | sha256sum | trunc 8) -}}
{{- end -}}
