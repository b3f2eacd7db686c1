{{- define "sluice.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-sluice" .Release.Name) (contains "sluice" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "sluice.selectorLabels" -}}
app.kubernetes.io/name: sluice
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "sluice.labels" -}}
{{ include "sluice.selectorLabels" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "sluice.image" -}}
{{- $repository := required "set image.repository: no image is published, so build one with `cargo xtask image`" .Values.image.repository -}}
{{- printf "%s:%s" $repository (required "set image.tag" .Values.image.tag) -}}
{{- end -}}

{{- define "sluice.apiServer" -}}
{{- if contains "@" .Values.apiServer -}}
  {{- fail "take the user and password out of apiServer: they are not used, and whoever can read the pod would see them" -}}
{{- end -}}
{{- required "set apiServer to the API server's own address, such as https://10.0.0.1:6443" .Values.apiServer -}}
{{- end -}}

{{/* The operator's KubeProxyConfiguration, less what cannot work in this pod. */}}
{{- define "sluice.config" -}}
{{- $config := .Values.config | default dict -}}
{{- if kindIs "string" $config -}}
  {{- $config = fromYaml $config -}}
  {{- with $config.Error -}}
    {{- fail (printf "config is not a YAML map: %s" .) -}}
  {{- end -}}
{{- end -}}
{{- $isFile := hasKey $config "kind" -}}
{{- $config = merge (deepCopy $config) (dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration") -}}
{{- if ne $config.kind "KubeProxyConfiguration" -}}
  {{- fail (printf "config is a %s; give the KubeProxyConfiguration alone" $config.kind) -}}
{{- end -}}

{{- /* Otherwise pods count as outside clients. With an existing file they did under kube-proxy too. */ -}}
{{- $names := $config.detectLocal | default dict -}}
{{- $detectors := dict "ClusterCIDR" $config.clusterCIDR "NodeCIDR" "the Node's" "BridgeInterface" $names.bridgeInterface "InterfaceNamePrefix" $names.interfaceNamePrefix -}}
{{- $detector := get $detectors ($config.detectLocalMode | default "ClusterCIDR" | toString) | default "" | toString | trim -}}
{{- if not (or $isFile $detector) -}}
  {{- fail "config gives no way to recognise pods: set config.clusterCIDR to the pods' range, such as 10.244.0.0/16; or config.detectLocalMode to NodeCIDR, to BridgeInterface with config.detectLocal.bridgeInterface, or to InterfaceNamePrefix with config.detectLocal.interfaceNamePrefix; or give kube-proxy's file with --set-file config=config.conf" -}}
{{- end -}}

{{- /* The pod has its own service account and knows its node. */ -}}
{{- $_ := unset $config "clientConnection" -}}
{{- $_ = unset $config "hostnameOverride" -}}
{{- /* The proxy that this one replaces holds the ports for a while. */ -}}
{{- $_ = unset $config "bindAddressHardFail" -}}
{{- /* The kubelet gives a node-critical pod this score, and going lower takes a capability. */ -}}
{{- $_ = set $config "oomScoreAdj" -997 -}}

{{- if .Values.monitoring.enabled -}}
  {{- $any := ternary "[::]" "0.0.0.0" (contains ":" ($config.bindAddress | default "")) -}}
  {{- $_ = set $config "metricsBindAddress" (printf "%s:10249" $any) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/* `kubectl sluice migrate` changes the selector, and an upgrade must not undo that. */}}
{{- define "sluice.migratedNodes" -}}
{{- $installed := lookup "apps/v1" "DaemonSet" .Release.Namespace (include "sluice.fullname" .) -}}
{{- dig "metadata" "annotations" "sluice/nodes" "" $installed -}}
{{- end -}}

{{- define "sluice.nodeSelector" -}}
{{- $selector := merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict) -}}
{{- $nodes := include "sluice.migratedNodes" . -}}
{{- if eq $nodes "all" -}}
  {{- $_ := unset $selector "service-proxy" -}}
{{- else if eq $nodes "labelled" -}}
  {{- $_ := set $selector "service-proxy" "sluice" -}}
{{- end -}}
{{- toYaml $selector -}}
{{- end -}}

{{/* Over HTTP, kube-proxy or an older agent could answer in this pod's place. */}}
{{- define "sluice.probe" -}}
exec:
  command: [/sluice, --probe={{ . }}, --probe-socket=/run/sluice/probe]
timeoutSeconds: 5
{{- end -}}
