{{- /*
The DaemonSet controller keeps one timer for minReadySeconds. With several new pods at once it can
forget the last, and the rollout stalls. So then the readiness probe waits instead.
*/}}
{{- $unavailable := .Values.rollout.maxUnavailable | default 0 -}}
{{- $surge := ternary 0 .Values.rollout.maxSurge (not (empty $unavailable)) -}}
{{- $pace := required "set rollout.maxSurge or rollout.maxUnavailable above 0" (or $surge $unavailable "") -}}
{{- $oneAtATime := eq (toString $pace) "1" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "sluice.fullname" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "sluice.labels" . | nindent 4 }}
  {{- with include "sluice.migratedNodes" . }}
  annotations:
    sluice/nodes: {{ quote . }}
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "sluice.selectorLabels" . | nindent 6 }}
  # The new agent stands by until the old one exits. For both to fit on a node, the pod declares no ports.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ $surge }}
      maxUnavailable: {{ $unavailable }}
  minReadySeconds: {{ ternary .Values.rollout.minReadySeconds 0 $oneAtATime }}
  template:
    metadata:
      labels:
        {{- include "sluice.selectorLabels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        kubectl.kubernetes.io/default-container: sluice
        # Part of the pod, so that a change rolls out node by node. A ConfigMap's would reach all at once.
        sluice/config: |
          {{- include "sluice.config" . | nindent 10 }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "sluice.fullname" . }}
      priorityClassName: system-node-critical
      hostNetwork: true
      # The cluster's DNS is behind a Service.
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.handOverSeconds 10 }}
      nodeSelector:
        {{- include "sluice.nodeSelector" . | nindent 8 }}
      tolerations:
        - operator: Exists
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if .Values.sysctls.enabled }}
      initContainers:
        - name: sysctls
          image: {{ include "sluice.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/sluice, --config=/etc/sluice/config.yaml, --init-only]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            # Any other container has a read-only /proc/sys.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
      {{- end }}
      containers:
        - name: sluice
          image: {{ include "sluice.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - /sluice
            - --config=/etc/sluice/config.yaml
            - --hostname-override=$(NODE_NAME)
            - --master=$(API_SERVER)
            - --probe-socket=/run/sluice/probe
            {{- with .Values.handOverSeconds }}
            - --hand-over={{ int . }}s
            {{- end }}
            {{- if has .Values.failover (list "enabled" "observe") }}
            - --failover={{ .Values.failover }}
            {{- end }}
          {{- with .Values.extraArgs }}
          args:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            - name: API_SERVER
              value: {{ include "sluice.apiServer" . | quote }}
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          readinessProbe:
            {{- include "sluice.probe" "ready" | nindent 12 }}
            periodSeconds: 5
            {{- if and (not $oneAtATime) .Values.rollout.minReadySeconds }}
            initialDelaySeconds: {{ .Values.rollout.minReadySeconds }}
            {{- end }}
          livenessProbe:
            {{- include "sluice.probe" "live" | nindent 12 }}
            periodSeconds: 30
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            # Kubernetes gives no capability to any other user.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
            - {name: run, mountPath: /run/sluice}
      volumes:
        - name: config
          downwardAPI:
            items:
              - path: config.yaml
                fieldRef:
                  fieldPath: metadata.annotations['sluice/config']
        - name: run
          emptyDir:
            medium: Memory
            sizeLimit: 1Mi
