{{- if .Values.monitoring.podMonitor.enabled }}
{{- if not .Values.monitoring.enabled }}
  {{- fail "the PodMonitor needs monitoring.enabled=true: without it the metrics are on loopback only" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "sluice.fullname" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) .Values.monitoring.labels (include "sluice.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "sluice.selectorLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - path: /metrics
      relabelings:
        # The pods declare no port. The second rule is for IPv6.
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: ([^:]+)
          targetLabel: __address__
          replacement: $1:10249
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: (.*:.*)
          targetLabel: __address__
          replacement: "[$1]:10249"
        # The rules and the dashboard select by these two.
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        - targetLabel: proxy
          replacement: sluice
        - targetLabel: job
          replacement: {{ .Values.monitoring.jobLabel | quote }}
        # During a rollout two pods share a node's address. Without these labels they are one target.
        - regex: pod|container
          action: labeldrop
{{- end }}
