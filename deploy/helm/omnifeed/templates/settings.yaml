{{- range include "omnifeed.connectors" . | fromYamlArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "omnifeed.metadata" (list $ .object dict) | nindent 2 }}
data:
  settings.yaml: |
    {{- toYaml .settings | nindent 4 }}
{{- end }}
