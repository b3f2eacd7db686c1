# A job for a Prometheus that runs in the cluster without the operator. It gives the same targets as the chart's PodMonitor.
scrape_configs:
  - job_name: sluice
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=sluice
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_phase]
        regex: Failed|Succeeded
        action: drop
      # The pods declare no port. The second rule is for IPv6.
      - source_labels: [__meta_kubernetes_pod_ip]
        regex: ([^:]+)
        target_label: __address__
        replacement: $1:10249
      - source_labels: [__meta_kubernetes_pod_ip]
        regex: (.*:.*)
        target_label: __address__
        replacement: "[$1]:10249"
      # The rules and the dashboard select by these two. Add no label for the pod or the container:
      # during a rollout two pods share a node's address, and would be counted twice.
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
      - target_label: proxy
        replacement: sluice
