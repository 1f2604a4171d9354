{{/*
Serve restarts an application's replicas when its `args` change, and not for what is under `deployments`.
So a policy's args hold its own settings and nothing else.
*/}}
{{- define "baton.serveConfig" -}}
{{- $served := include "baton.policies" . | fromJson -}}
{{- $groups := include "baton.groups" . | fromJson -}}
{{- $known := dict "policies" $served.names -}}
{{- $onServices := dict "num_cpus" 0 "resources" (dict "baton-services" 0.01) -}}
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 8000}
applications:
  {{- range $index, $name := $served.names }}
  {{- $policy := get $served.policies $name }}
  {{- $settings := omit $policy "replicas" "max_replicas" "gpu_share" "worker_group" "vllm" }}
  {{- if $policy.vllm }}
    {{- $_ := set $settings "backbone" (printf "http://%s:8001" (include "baton.vllmName" (list $ $name))) }}
  {{- end }}
  {{- $hasGpu := dig "resources" "limits" "nvidia.com/gpu" 0 (get $groups $policy.worker_group) }}
  {{- $usesGpu := and $hasGpu (not $policy.upstream) (ne ($policy.device | default "auto") "cpu") }}
  - name: policy-{{ $name }}
    import_path: baton_service.deploy.cluster:policy
    route_prefix: {{ ternary "/" (printf "/v1/policies/%s" $name) (eq $index 0) }}
    args: {{ toJson (dict "name" $name "is_default" (eq $index 0) "settings" $settings) }}
    deployments:
      - name: PolicyReplica
        user_config: {{ toJson $known }}
        graceful_shutdown_timeout_s: {{ int $.Values.rollout.drainSeconds }}
        max_surge_percent: {{ $.Values.rollout.surgePercent }}
        autoscaling_config:
          min_replicas: {{ $policy.replicas }}
          max_replicas: {{ $policy.max_replicas }}
          metrics_interval_s: 2
          look_back_period_s: 6
          upscale_delay_s: {{ int $.Values.autoscaling.scaleUpAfterSeconds }}
          downscale_delay_s: {{ int $.Values.autoscaling.scaleDownAfterSeconds }}
          policy: {policy_function: "baton_service.deploy.autoscaling:replicas_for_load"}
        ray_actor_options:
          num_cpus: 0
          num_gpus: {{ if $usesGpu }}{{ $policy.gpu_share }}{{ else }}0{{ end }}
          # Only its group's pods have this, which keeps it off the head and makes Ray's autoscaler add a pod.
          resources: {baton-workers-{{ $policy.worker_group }}: {{ $policy.gpu_share }}}
  {{- end }}
  - name: admin
    import_path: baton_service.deploy.cluster:admin
    route_prefix: /admin
    deployments:
      - name: AdminReplica
        user_config: {{ toJson $known }}
        ray_actor_options: {{ toJson $onServices }}
  {{- range $name, $bridge := include "baton.bridges" . | fromJson }}
  - name: bridge-{{ $name }}
    import_path: baton_service.deploy.cluster:bridge
    route_prefix: null
    args: {{ toJson (dict "name" $name "settings" $bridge) }}
    deployments:
      - name: BridgeReplica
        ray_actor_options: {{ toJson $onServices }}
  {{- end }}
{{- end -}}
