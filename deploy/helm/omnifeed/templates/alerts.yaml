{{- if .Values.prometheusRule.enabled }}
{{- /* Narrowed to this release's connectors, so that two releases do not raise each other's alerts. */}}
{{- $names := keys .Values.connectors | sortAlpha }}
{{- $ours := printf "namespace=%q, connector=~%q" .Release.Namespace (join "|" $names) }}
{{- /* We know which connectors should exist, so one that never started is down too. */}}
{{- $absent := list }}
{{- range $names }}
{{- $absent = append $absent (printf "absent(omnifeed_build_info{namespace=%q, connector=%q})" $.Release.Namespace .) }}
{{- end }}
{{- $spec := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range $spec.groups }}
{{- range .rules }}
{{- $_ := set . "expr" (eq .alert "OmnifeedDown" | ternary (join "\nor " $absent) (replace `connector!=""` $ours .expr)) }}
{{- $_ = set .annotations "runbook_url" (replace "docs/runbook.md" $.Values.prometheusRule.runbookUrl .annotations.runbook_url) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "omnifeed.metadata" (list . (include "omnifeed.fullname" .) .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
