# Alerts about the daemon itself. Episodes reach Alertmanager through the bridge instead.
groups:
  - name: midwatch
    rules:
      - alert: MidwatchDown
        expr: up{job="midwatch"} == 0 or absent(up{job="midwatch"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Midwatch does not respond, so the telemetry may be unmonitored.

      - alert: MidwatchDeaf
        expr: midwatch_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Midwatch is running but cannot ingest telemetry. /healthz gives the cause.

      # Increase the 86400 s if passes are over a day apart. A single source gets an episode.
      - alert: MidwatchHearsNothing
        expr: time() - max without (source) (midwatch_last_heard_timestamp_seconds) > 86400
        labels: {severity: warning}
        annotations:
          summary: No telemetry has reached Midwatch for a day.

      - alert: MidwatchMonitoringGap
        expr: midwatch_problems{kind="coverage"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A source or a configured check is not monitored. midwatch status gives the cause.

      - alert: MidwatchLagging
        expr: midwatch_lag_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Midwatch is not keeping up with the broker, so alarms are late.

      - alert: MidwatchRetrainingFailed
        expr: sum without (outcome) (increase(midwatch_retrainings_total{outcome!="fitted"}[6h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A retraining failed, and the old model is still in use.

      - alert: MidwatchModelOld
        expr: midwatch_model_age_seconds > 65 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The model of {{ $labels.source }} is older than two monthly retraining periods.

      # A source that meets its budget on average still exceeds it by chance in many months, so
      # the rule allows two standard deviations of a Poisson count.
      - alert: MidwatchBudgetOverspent
        expr: >-
          midwatch_budget_spent_episodes
          > midwatch_budget_episodes + 2 * sqrt(midwatch_budget_episodes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} is well over its budget of false alarms."

      - alert: MidwatchDiskLow
        expr: midwatch_disk_free_bytes < 1e9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Under 1 GB is free for Midwatch's state.

      - alert: MidwatchAlarmsUndelivered
        expr: midwatch_outbox_pending > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Episode messages for {{ $labels.receiver }} are not being delivered.
