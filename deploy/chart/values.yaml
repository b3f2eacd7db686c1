image:
  # Required. No image is published: build one with `cargo xtask image`.
  repository: ""
  # Required. It may end in a digest: `0.1.0@sha256:…`.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Required. The API server's own address, such as https://10.0.0.1:6443. Not that of the
# `kubernetes` Service, which only works once a proxy runs.
apiServer: ""

# Required. A KubeProxyConfiguration, as a map or as text (`--set-file config=config.conf`). Unless it is
# a whole file, with its `kind`, it must say how to recognise pods: by `clusterCIDR`, or a `detectLocalMode`.
config: {}

# What to do about endpoints that die before the API knows: enabled, observe or disabled.
# A Service's annotation `sluice/failover` overrides it.
failover: disabled

# More flags for the agent. Beside a configuration file only a few count, such as `-v=4`.
extraArgs: []

# Limits Sluice to some nodes, for example `service-proxy: sluice`. Linux is always required.
nodeSelector: {}
affinity: {}
podAnnotations: {}
podLabels: {}

sysctls:
  # Sets the conntrack sysctls from a privileged init container.
  enabled: true

# How long an agent that is told to stop, and has no successor, waits for another proxy.
handOverSeconds: 60

rollout:
  # The number or percentage of nodes that upgrade at a time.
  maxSurge: 1
  # Above 0 it counts in place of maxSurge: the old agent exits first, so a full node needs no room for two.
  maxUnavailable: 0
  # How long a new agent must be ready before the old one is stopped. With several nodes at a
  # time, it counts from the agent's start.
  minReadySeconds: 5

# No limits: a throttled or killed proxy delays every Service on its node, and the kernel charges the
# table to the container's memory. The request covers 1,000 Services of 10 endpoints; 5,000 of 50 need 90Mi.
# Hashing adds about 120Ki for each frontend.
resources:
  requests:
    cpu: 10m
    memory: 32Mi

pluginRole:
  # Creates the roles that users of `kubectl sluice` need, and binds them to nobody.
  enabled: false

monitoring:
  # Serves the metrics on the node's address, without authentication, instead of on loopback.
  enabled: false
  # The `job` label of the series. Existing alerts for kube-proxy select `kube-proxy`.
  jobLabel: sluice
  # Labels by which a Prometheus or Grafana picks up the objects below.
  labels: {}
  podMonitor:
    enabled: false
  prometheusRule:
    enabled: false
  dashboard:
    enabled: false
