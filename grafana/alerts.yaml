# Prometheus alerting rules. Set the start of each runbook_url to where your people read that page.
# Every selector says connector!="", which the Helm chart replaces with its own release's connectors.
groups:
  - name: omnifeed
    rules:
      - alert: OmnifeedDown
        expr: |
          max by (namespace, connector) (max_over_time(omnifeed_build_info{connector!=""}[6h]))
          unless max by (namespace, connector) (omnifeed_build_info{connector!=""})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No instance of {{ $labels.connector }} is running, or none can be scraped.
          runbook_url: docs/runbook.md#down

      - alert: OmnifeedHalted
        expr: |
          max by (namespace, connector, reason) (omnifeed_halted{connector!=""}) == 1
          unless max by (namespace, connector, reason) (omnifeed_table_halted{connector!=""}) == 1
          unless max by (namespace, connector, reason) (omnifeed_source_state{connector!="", state="halted"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.connector }} has stopped publishing and needs an operator: {{ $labels.reason }}."
          runbook_url: docs/runbook.md#{{ $labels.reason }}

      - alert: OmnifeedTableHalted
        expr: max by (namespace, connector, table, reason) (omnifeed_table_halted{connector!=""}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.connector }} has stopped publishing {{ $labels.table }}, which needs an operator: {{ $labels.reason }}."
          runbook_url: docs/runbook.md#{{ $labels.reason }}

      - alert: OmnifeedSourceHalted
        expr: max by (namespace, connector, source, reason) (omnifeed_source_state{connector!="", state="halted"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.connector }} has stopped publishing all or part of {{ $labels.source }}, which needs an operator: {{ $labels.reason }}."
          runbook_url: docs/runbook.md#{{ $labels.reason }}

      - alert: OmnifeedSourceUnreachable
        expr: |
          time() - max by (namespace, connector) (omnifeed_last_poll_timestamp_seconds{connector!=""}) > 120
          unless max by (namespace, connector) (omnifeed_halted{connector!=""}) == 1
          unless max by (namespace, connector) (omnifeed_paused{connector!="", source="", table=""})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.connector }} has not reached its source for five minutes."
          runbook_url: docs/runbook.md#source-unreachable

      # What is paused lags too, on purpose: a pause that is forgotten ends in a gap, once a cleanup comes.
      - alert: OmnifeedLagging
        expr: |
          min by (namespace, connector) (
            omnifeed_lag_seconds{connector!=""} unless omnifeed_standby{connector!=""} == 1
          ) > 300
          unless max by (namespace, connector) (omnifeed_halted{connector!=""}) == 1
          unless max by (namespace, connector) (omnifeed_source_lag_seconds{connector!=""})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.connector }} is {{ $value | humanizeDuration }} behind its source."
          runbook_url: docs/runbook.md#lagging

      - alert: OmnifeedSourceLagging
        expr: |
          min by (namespace, connector, source) (
            omnifeed_source_lag_seconds{connector!=""} unless ignoring (source) omnifeed_standby{connector!=""} == 1
          ) > 300
          unless max by (namespace, connector, source) (omnifeed_source_state{connector!="", state="halted"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.connector }} is {{ $value | humanizeDuration }} behind {{ $labels.source }}."
          runbook_url: docs/runbook.md#lagging

      # A handful of fallbacks is normal: every overwrite is one.
      - alert: OmnifeedMostlyFallingBack
        expr: |
          sum by (namespace, connector) (increase(omnifeed_intervals_total{connector!="", path="fallback"}[30m]))
          / sum by (namespace, connector) (increase(omnifeed_intervals_total{connector!=""}[30m])) > 0.5
          and sum by (namespace, connector) (increase(omnifeed_intervals_total{connector!="", path="fallback"}[30m])) >= 10
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.connector }} compares whole tables for {{ $value | humanizePercentage }} of its intervals."
          runbook_url: docs/runbook.md#mostly-falling-back

      # Rolling out a connector with a standby fences twice.
      - alert: OmnifeedRepeatedlyFenced
        expr: |
          sum by (namespace, connector) (increase(omnifeed_transactions_total{connector!="", outcome="fenced"}[30m])) > 4
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.connector }} was fenced more than four times in half an hour."
          runbook_url: docs/runbook.md#repeatedly-fenced

      # increase() alone cannot see a value that was omitted before the first scrape.
      - alert: OmnifeedValuesOmitted
        expr: |
          sum by (namespace, connector, type) (
            increase(omnifeed_values_omitted_total{connector!=""}[1h]) > 0
            or (omnifeed_values_omitted_total{connector!=""} > 0 unless omnifeed_values_omitted_total{connector!=""} offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.connector }} left values out of {{ $labels.type }} records that were too large for Kafka."
          runbook_url: docs/runbook.md#values-omitted

      - alert: OmnifeedDeadLetters
        expr: |
          sum by (namespace, connector, type, reason) (
            increase(omnifeed_dead_letters_total{connector!=""}[1h]) > 0
            or (omnifeed_dead_letters_total{connector!=""} > 0 unless omnifeed_dead_letters_total{connector!=""} offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.connector }} sent {{ $labels.type }} rows to its dead-letter topic: {{ $labels.reason }}."
          runbook_url: docs/runbook.md#dead-letters

      # The two above name the type and the reason. Among many sources, this names the source.
      - alert: OmnifeedSourceIncomplete
        expr: |
          sum by (namespace, connector, source, what) (
            increase(omnifeed_source_left_out_total{connector!=""}[1h]) > 0
            or (omnifeed_source_left_out_total{connector!=""} > 0 unless omnifeed_source_left_out_total{connector!=""} offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.connector }} left {{ $labels.what }} of {{ $labels.source }} out of its topics."
          runbook_url: docs/runbook.md#dead-letters
