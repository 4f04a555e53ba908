{{- if and .Values.serviceAccount.create (ne .Values.mode "embedded") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "omnifeed.metadata" (list . (include "omnifeed.serviceAccountName" .) dict) | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
