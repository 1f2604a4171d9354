groups:
  - name: baton
    rules:
      - alert: BatonDown
        expr: absent(up{job="baton"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Baton's metrics cannot be read. Its admin application or its Redis is away.
      - alert: BatonNoReplica
        expr: max by (policy) (baton_replicas{job="baton"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.policy }} has no replica that takes robots."
      - alert: BatonRobotsStarving
        expr: |
          sum by (policy) (rate(baton_starved_ticks_total{job="baton"}[2m]))
          / sum by (policy) (rate(baton_starved_ticks_total{job="baton"}[2m]) + rate(baton_ticks_total{job="baton"}[2m]))
          > 0.01
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Robots of {{ $labels.policy }} have no action in {{ $value | humanizePercentage }} of their ticks."
      - alert: BatonDeadlinesMissed
        expr: |
          sum by (policy) (rate(baton_deadline_misses_total{job="baton"}[5m]))
          / sum by (policy) (rate(baton_calls_total{job="baton"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 1% of the calls to {{ $labels.policy }} are late."
      - alert: BatonLowHeadroom
        expr: min by (policy) (baton_headroom_ratio{job="baton"} and baton_replicas{job="baton"} > 0) < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.policy }} is nearly full. Add a replica, or raise local fractions."
      - alert: BatonCallsFailing
        expr: sum by (policy) (rate(baton_refusals_total{job="baton",code=~"failed|unavailable"}[5m])) > 0
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.policy }} keep failing. See its log."
      - alert: BatonUnfamiliarScenes
        expr: |
          sum by (policy) (rate(baton_risk_sum{job="baton"}[15m])) / sum by (policy) (rate(baton_risk_count{job="baton"}[15m]))
          > 0.75
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The predictors of {{ $labels.policy }} meet scenes unlike their training. Record and train again."
