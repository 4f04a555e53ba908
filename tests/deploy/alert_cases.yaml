# For `promtool test rules`, run by test_alerts.py beside a copy of the rules. One sample a minute.
rule_files: [alerts.yaml]
tests:
  - name: a connector that stays away is down, and a restart is not
    interval: 1m
    input_series:
      - {series: 'omnifeed_build_info{namespace="data", connector="crm", instance="a"}', values: 1x5 stale}
      - {series: 'omnifeed_build_info{namespace="data", connector="crm", instance="b"}', values: _x8 1x10 stale}
    alert_rule_test:
      - {alertname: OmnifeedDown, eval_time: 7m, exp_alerts: []}
      - {alertname: OmnifeedDown, eval_time: 15m, exp_alerts: []}
      - alertname: OmnifeedDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: &critical {namespace: data, connector: crm, severity: critical}
            exp_annotations:
              summary: No instance of crm is running, or none can be scraped.
              runbook_url: docs/runbook.md#down

  - name: a halt raises one alert, with its reason, and a short wait for the source none
    interval: 1m
    input_series:
      - {series: 'omnifeed_halted{namespace="data", connector="crm", reason="no_source"}', values: 1 1 0x30}
      - {series: 'omnifeed_halted{namespace="data", connector="crm", reason="gap"}', values: 0x4 1x30}
      - {series: 'omnifeed_lag_seconds{namespace="data", connector="crm"}', values: 0+60x30}
      - {series: 'omnifeed_last_poll_timestamp_seconds{namespace="data", connector="crm"}', values: 0+60x4 240x30}
    alert_rule_test:
      - {alertname: OmnifeedHalted, eval_time: 1m, exp_alerts: []}
      - {alertname: OmnifeedHalted, eval_time: 4m, exp_alerts: []}
      - {alertname: OmnifeedLagging, eval_time: 25m, exp_alerts: []}
      - {alertname: OmnifeedSourceUnreachable, eval_time: 25m, exp_alerts: []}
      - alertname: OmnifeedHalted
        eval_time: 8m
        exp_alerts:
          - exp_labels: {namespace: data, connector: crm, severity: critical, reason: gap}
            exp_annotations:
              summary: "crm has stopped publishing and needs an operator: gap."
              runbook_url: docs/runbook.md#gap

  - name: a table that halts on its own is named, in one alert
    interval: 1m
    input_series:
      - {series: 'omnifeed_halted{namespace="data", connector="crm", reason="gap"}', values: 1x10}
      - {series: 'omnifeed_table_halted{namespace="data", connector="crm", table="docs", reason="gap"}', values: 1x10}
    alert_rule_test:
      - {alertname: OmnifeedHalted, eval_time: 5m, exp_alerts: []}
      - {alertname: OmnifeedTableHalted, eval_time: 1m, exp_alerts: []}
      - alertname: OmnifeedTableHalted
        eval_time: 5m
        exp_alerts:
          - exp_labels: {namespace: data, connector: crm, severity: critical, table: docs, reason: gap}
            exp_annotations:
              summary: "crm has stopped publishing docs, which needs an operator: gap."
              runbook_url: docs/runbook.md#gap

  - name: polls that stop mean an unreachable source, whatever a standby says
    interval: 1m
    input_series:
      - series: omnifeed_last_poll_timestamp_seconds{namespace="data", connector="crm", instance="a"}
        values: 0+60x10 600x20
      - series: omnifeed_last_poll_timestamp_seconds{namespace="data", connector="crm", instance="b"}
        values: 0x30
      - {series: 'omnifeed_halted{namespace="data", connector="crm", reason="gap"}', values: 0x30}
    alert_rule_test:
      - {alertname: OmnifeedSourceUnreachable, eval_time: 14m, exp_alerts: []}
      - alertname: OmnifeedSourceUnreachable
        eval_time: 16m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations:
              summary: crm has not reached its source for five minutes.
              runbook_url: docs/runbook.md#source-unreachable

  - name: lag that lasts is an alert, and a burst is not
    interval: 1m
    input_series:
      - {series: 'omnifeed_lag_seconds{namespace="data", connector="crm", instance="a"}', values: 0+60x8 0+60x20}
      - {series: 'omnifeed_standby{namespace="data", connector="crm", instance="a"}', values: 0x30}
      - {series: 'omnifeed_lag_seconds{namespace="data", connector="crm", instance="b"}', values: 0x30}
      - {series: 'omnifeed_standby{namespace="data", connector="crm", instance="b"}', values: 1x30}
    alert_rule_test:
      - {alertname: OmnifeedLagging, eval_time: 8m, exp_alerts: []}
      - alertname: OmnifeedLagging
        eval_time: 21m
        exp_alerts:
          - exp_labels: &warning {namespace: data, connector: crm, severity: warning}
            exp_annotations:
              summary: crm is 12m 0s behind its source.
              runbook_url: docs/runbook.md#lagging

  - name: three intervals in four fall back
    interval: 1m
    input_series:
      - {series: 'omnifeed_intervals_total{namespace="data", connector="crm", path="fallback"}', values: 0+3x70}
      - {series: 'omnifeed_intervals_total{namespace="data", connector="crm", path="pruned"}', values: 0+1x70}
    alert_rule_test:
      - {alertname: OmnifeedMostlyFallingBack, eval_time: 20m, exp_alerts: []}
      - alertname: OmnifeedMostlyFallingBack
        eval_time: 65m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: crm compares whole tables for 75% of its intervals.
              runbook_url: docs/runbook.md#mostly-falling-back

  - name: one interval in four falls back
    interval: 1m
    input_series:
      - {series: 'omnifeed_intervals_total{namespace="data", connector="crm", path="fallback"}', values: 0+1x70}
      - {series: 'omnifeed_intervals_total{namespace="data", connector="crm", path="pruned"}', values: 0+3x70}
    alert_rule_test:
      - {alertname: OmnifeedMostlyFallingBack, eval_time: 65m, exp_alerts: []}

  - name: an idle graph is overwritten now and then
    interval: 1m
    input_series:
      - {series: 'omnifeed_intervals_total{namespace="data", connector="crm", path="fallback"}', values: 0+0.1x70}
    alert_rule_test:
      - {alertname: OmnifeedMostlyFallingBack, eval_time: 65m, exp_alerts: []}

  - name: a rollout fences twice, and two instances that evict each other go on
    interval: 1m
    input_series:
      - series: omnifeed_transactions_total{namespace="data", connector="crm", outcome="fenced"}
        values: 0x9 2x30 2+1x20
      - series: omnifeed_transactions_total{namespace="data", connector="crm", outcome="committed"}
        values: 0+100x60
    alert_rule_test:
      - {alertname: OmnifeedRepeatedlyFenced, eval_time: 20m, exp_alerts: []}
      - alertname: OmnifeedRepeatedlyFenced
        eval_time: 50m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: crm was fenced more than four times in half an hour.
              runbook_url: docs/runbook.md#repeatedly-fenced

  - name: the first omitted value is an alert, as is a later one, each for an hour
    interval: 1m
    input_series:
      - {series: 'omnifeed_values_omitted_total{namespace="data", connector="crm", type="Doc"}', values: _x5 1x80 2x10}
      - {series: 'omnifeed_values_omitted_total{namespace="data", connector="crm", type="Tag"}', values: 0x95}
    alert_rule_test:
      - {alertname: OmnifeedValuesOmitted, eval_time: 3m, exp_alerts: []}
      - {alertname: OmnifeedValuesOmitted, eval_time: 75m, exp_alerts: []}
      - alertname: OmnifeedValuesOmitted
        eval_time: 6m
        exp_alerts: &omitted
          - exp_labels: {namespace: data, connector: crm, severity: warning, type: Doc}
            exp_annotations:
              summary: crm left values out of Doc records that were too large for Kafka.
              runbook_url: docs/runbook.md#values-omitted
      - {alertname: OmnifeedValuesOmitted, eval_time: 90m, exp_alerts: *omitted}

  - name: the first dead letter is an alert with its reason, as is a later one, each for an hour
    interval: 1m
    input_series:
      - series: omnifeed_dead_letters_total{namespace="data", connector="crm", type="docs", reason="null_key"}
        values: _x5 1x80 2x10
      - series: omnifeed_dead_letters_total{namespace="data", connector="crm", type="docs", reason="oversized"}
        values: 0x95
    alert_rule_test:
      - {alertname: OmnifeedDeadLetters, eval_time: 3m, exp_alerts: []}
      - {alertname: OmnifeedDeadLetters, eval_time: 75m, exp_alerts: []}
      - alertname: OmnifeedDeadLetters
        eval_time: 6m
        exp_alerts: &dead_letters
          - exp_labels: {namespace: data, connector: crm, severity: warning, type: docs, reason: null_key}
            exp_annotations:
              summary: "crm sent docs rows to its dead-letter topic: null_key."
              runbook_url: docs/runbook.md#dead-letters
      - {alertname: OmnifeedDeadLetters, eval_time: 90m, exp_alerts: *dead_letters}

  - name: among many sources, each alert names its source, and one's halt hides no other's lag
    interval: 1m
    input_series:
      - {series: 'omnifeed_halted{namespace="data", connector="crm", reason="gap"}', values: 1x20}
      - {series: 'omnifeed_source_state{namespace="data", connector="crm", source="acme", state="halted", reason="gap"}', values: 1x20}
      - {series: 'omnifeed_source_state{namespace="data", connector="crm", source="bolt", state="paused"}', values: 1x20}
      - {series: 'omnifeed_source_lag_seconds{namespace="data", connector="crm", source="acme"}', values: 0+60x20}
      - {series: 'omnifeed_source_lag_seconds{namespace="data", connector="crm", source="bolt"}', values: 0+60x20}
      - {series: 'omnifeed_source_lag_seconds{namespace="data", connector="crm", source="bolt", instance="b"}', values: 0x20}
      - {series: 'omnifeed_standby{namespace="data", connector="crm", instance="b"}', values: 1x20}
      - {series: 'omnifeed_source_left_out_total{namespace="data", connector="crm", source="bolt", what="rows"}', values: 0x5 1x15}
    alert_rule_test:
      - {alertname: OmnifeedHalted, eval_time: 5m, exp_alerts: []}
      - {alertname: OmnifeedSourceHalted, eval_time: 1m, exp_alerts: []}
      - {alertname: OmnifeedSourceLagging, eval_time: 8m, exp_alerts: []}
      - {alertname: OmnifeedSourceIncomplete, eval_time: 4m, exp_alerts: []}
      - alertname: OmnifeedSourceHalted
        eval_time: 5m
        exp_alerts:
          - exp_labels: {namespace: data, connector: crm, severity: critical, source: acme, reason: gap}
            exp_annotations:
              summary: "crm has stopped publishing all or part of acme, which needs an operator: gap."
              runbook_url: docs/runbook.md#gap
      - alertname: OmnifeedSourceLagging
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: data, connector: crm, severity: warning, source: bolt}
            exp_annotations:
              summary: crm is 15m 0s behind bolt.
              runbook_url: docs/runbook.md#lagging
      - alertname: OmnifeedSourceIncomplete
        eval_time: 10m
        exp_alerts:
          - exp_labels: {namespace: data, connector: crm, severity: warning, source: bolt, what: rows}
            exp_annotations:
              summary: crm left rows of bolt out of its topics.
              runbook_url: docs/runbook.md#dead-letters

  - name: a paused connector may lose sight of its source, and many sources do not lag as one
    interval: 1m
    input_series:
      - {series: 'omnifeed_paused{namespace="data", connector="crm"}', values: 1x20}
      - {series: 'omnifeed_last_poll_timestamp_seconds{namespace="data", connector="crm"}', values: 0x20}
      - {series: 'omnifeed_lag_seconds{namespace="data", connector="crm"}', values: 0+60x20}
      - {series: 'omnifeed_source_lag_seconds{namespace="data", connector="crm", source="acme"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: OmnifeedSourceUnreachable, eval_time: 15m, exp_alerts: []}
      - {alertname: OmnifeedLagging, eval_time: 15m, exp_alerts: []}
