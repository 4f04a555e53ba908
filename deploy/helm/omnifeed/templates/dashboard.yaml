{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- /* The dot keeps this apart from the settings of a connector named "dashboard". */}}
  {{- include "omnifeed.metadata" (list . (print (include "omnifeed.fullname" .) ".dashboard") .Values.dashboard.labels) | nindent 2 }}
  {{- with .Values.dashboard.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  omnifeed.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
