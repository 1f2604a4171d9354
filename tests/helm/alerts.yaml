# For `promtool test rules`. The policy `good` must raise nothing.
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="site-baton-admin",namespace="default"}', values: "1x20 0x9"}
      - {series: 'baton_ticks_total{job="site-baton-admin",namespace="default",policy="good"}', values: "0+1000x20"}
      - {series: 'baton_starved_ticks_total{job="site-baton-admin",namespace="default",policy="good"}', values: "0+5x20"}
      - {series: 'baton_replicas{job="site-baton-admin",namespace="default",policy="good"}', values: "2x20"}
      - {series: 'baton_headroom_ratio{job="site-baton-admin",namespace="default",policy="good"}', values: "0.3x20"}
      - {series: 'baton_ticks_total{job="site-baton-admin",namespace="default",policy="full"}', values: "0+950x20"}
      - {series: 'baton_starved_ticks_total{job="site-baton-admin",namespace="default",policy="full"}', values: "0+50x20"}
      - {series: 'baton_replicas{job="site-baton-admin",namespace="default",policy="full"}', values: "1x20"}
      - {series: 'baton_headroom_ratio{job="site-baton-admin",namespace="default",policy="full"}', values: "-0.2x20"}
      - {series: 'baton_replicas{job="site-baton-admin",namespace="default",policy="gone"}', values: "0x20"}
      - {series: 'baton_headroom_ratio{job="site-baton-admin",namespace="default",policy="gone"}', values: "0x20"}
    promql_expr_test:
      - expr: count by (alertname, policy) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="BatonRobotsStarving",policy="full"}', value: 1}
          - {labels: '{alertname="BatonLowHeadroom",policy="full"}', value: 1}
          - {labels: '{alertname="BatonNoReplica",policy="gone"}', value: 1}
      - expr: count(ALERTS{alertstate="firing",alertname="BatonDown"})
        eval_time: 25m
        exp_samples:
          - {labels: "{}", value: 1}
