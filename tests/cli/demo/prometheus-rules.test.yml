# For `promtool test rules`. Each rule fires on its own fault, and not on the nearest healthy case.
rule_files: [../../../config/prometheus-rules.yml]
evaluation_interval: 1m

tests:
  - name: down, but not for one missed scrape
    interval: 1m
    input_series:
      - {series: 'up{job="midwatch",instance="a"}', values: 1 0 1 1 0x5}
    alert_rule_test:
      - {alertname: MidwatchDown, eval_time: 1m}
      - alertname: MidwatchDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: midwatch, instance: a}
            exp_annotations: &down
              summary: Midwatch does not respond, so the telemetry may be unmonitored.

  - name: never scraped at all
    interval: 1m
    alert_rule_test:
      - alertname: MidwatchDown
        eval_time: 3m
        exp_alerts:
          - {exp_labels: {severity: critical, job: midwatch}, exp_annotations: *down}

  - name: disconnected, but not for a quick reconnection
    interval: 1m
    input_series:
      - {series: midwatch_healthy, values: 1 0 1 1 0x5}
    alert_rule_test:
      - {alertname: MidwatchDeaf, eval_time: 1m}
      - alertname: MidwatchDeaf
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Midwatch is running but cannot ingest telemetry. /healthz gives the cause.

  - name: every source silent, but not only one
    interval: 1m
    input_series:
      - {series: 'midwatch_last_heard_timestamp_seconds{source="K7"}', values: 0x1700}
      - {series: 'midwatch_last_heard_timestamp_seconds{source="K9"}', values: 0+60x120 7200x1600}
    alert_rule_test:
      - {alertname: MidwatchHearsNothing, eval_time: 25h}
      - alertname: MidwatchHearsNothing
        eval_time: 27h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: No telemetry has reached Midwatch for a day.}

  - name: lagging, but not while a dump drains
    interval: 1m
    input_series:
      - {series: midwatch_lag_seconds, values: 0+60x4 0+60x10}
    alert_rule_test:
      - {alertname: MidwatchLagging, eval_time: 4m}
      - alertname: MidwatchLagging
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Midwatch is not keeping up with the broker, so alarms are late.

  - name: a failed retraining, but not a good one
    interval: 1m
    input_series:
      - {series: 'midwatch_retrainings_total{outcome="fitted"}', values: 0 1x500}
      - {series: 'midwatch_retrainings_total{outcome="crashed"}', values: 0x9 1x500}
    alert_rule_test:
      - {alertname: MidwatchRetrainingFailed, eval_time: 5m}
      - alertname: MidwatchRetrainingFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A retraining failed, and the old model is still in use."}
      - {alertname: MidwatchRetrainingFailed, eval_time: 7h}

  - name: an old model, an overspent budget, a full disk and an unreachable receiver
    interval: 1m
    input_series:
      - {series: 'midwatch_model_age_seconds{source="K7"}', values: 6000000x70}
      - {series: 'midwatch_model_age_seconds{source="K9"}', values: 2700000x70}
      - {series: 'midwatch_budget_episodes{source="K7"}', values: 1x70}
      - {series: 'midwatch_budget_episodes{source="K9"}', values: 1x70}
      - {series: 'midwatch_budget_spent_episodes{source="K7"}', values: 4x70}
      - {series: 'midwatch_budget_spent_episodes{source="K9"}', values: 3x70}
      - {series: 'midwatch_disk_free_bytes{instance="a"}', values: 500000000x70}
      - {series: 'midwatch_disk_free_bytes{instance="b"}', values: 5000000000x70}
      - {series: 'midwatch_outbox_pending{receiver="yamcs"}', values: 2x70}
      - {series: 'midwatch_outbox_pending{receiver="mqtt"}', values: 0x60 1x10}
    alert_rule_test:
      - alertname: MidwatchModelOld
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, source: K7}
            exp_annotations: {summary: The model of K7 is older than two monthly retraining periods.}
      - alertname: MidwatchBudgetOverspent
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, source: K7}
            exp_annotations: {summary: K7 is well over its budget of false alarms.}
      - alertname: MidwatchDiskLow
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Under 1 GB is free for Midwatch's state.}
      - alertname: MidwatchAlarmsUndelivered
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical, receiver: yamcs}
            exp_annotations: {summary: Episode messages for yamcs are not being delivered.}

  - name: a monitoring gap, but not a channel that arrives a few minutes late
    interval: 1m
    input_series:
      - {series: 'midwatch_problems{kind="coverage"}', values: 1x5 0x5 1x20}
    alert_rule_test:
      - {alertname: MidwatchMonitoringGap, eval_time: 5m}
      - alertname: MidwatchMonitoringGap
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, kind: coverage}
            exp_annotations:
              summary: A source or a configured check is not monitored. midwatch status gives the cause.
