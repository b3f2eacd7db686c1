{{- if .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sluice.fullname" . }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- /* Grafana's sidecar loads the ConfigMaps that have this label. */}}
    {{- merge (dict) .Values.monitoring.labels (dict "grafana_dashboard" "1") (include "sluice.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  sluice.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
