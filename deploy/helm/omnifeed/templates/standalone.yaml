{{- if eq .Values.mode "standalone" }}
{{- range include "omnifeed.connectors" . | fromYamlArray }}
{{- $selector := include "omnifeed.selector" (list $ .) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "omnifeed.metadata" (list $ .object ($selector | fromYaml)) | nindent 2 }}
spec:
  replicas: {{ .standby | ternary 2 1 }}
  {{- /* The new pod fences the old one, which stays until the new one is ready. */}}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    {{- include "omnifeed.podTemplate" (list $ (list .) $selector) | nindent 4 }}
      {{- if and .standby (not $.Values.affinity) }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- $selector | nindent 20 }}
      {{- end }}
      containers:
        {{- include "omnifeed.container" (list $ .) | nindent 8 }}
      volumes:
        {{- include "omnifeed.volumesOf" (list $ (list .)) | nindent 8 }}
{{- if .standby }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "omnifeed.metadata" (list $ .object dict) | nindent 2 }}
spec:
  maxUnavailable: 1
  {{- /* A halted connector is unready, and must not hold up a node drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
