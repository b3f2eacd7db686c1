# Sluice's recording and alerting rules: a rule file for Prometheus, and the spec of the chart's PrometheusRule.
# They need the target labels `proxy="sluice"` and `node`, and work under any job name.
groups:
  - name: sluice
    rules:
      - record: node:sluice_apply_latency_seconds:p99_rate5m
        expr: |
          histogram_quantile(0.99, sum by (node, le) (rate(sluice_apply_latency_seconds_bucket{proxy="sluice"}[5m])))

      - record: cluster:sluice_apply_latency_seconds_bucket:rate5m
        expr: |
          sum by (le) (rate(sluice_apply_latency_seconds_bucket{proxy="sluice"}[5m]))

      - record: cluster:sluice_network_programming_duration_seconds:p99_rate5m
        expr: |
          histogram_quantile(0.99,
            sum by (le) (rate(kubeproxy_network_programming_duration_seconds_bucket{proxy="sluice"}[5m])))

      - alert: SluiceAbsent
        expr: |
          absent(up{proxy="sluice"} == 1)
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Prometheus reaches no Sluice agent.
          runbook: docs/runbook.md#sluiceabsent

      # When all are down, SluiceAbsent says so once.
      - alert: SluiceDown
        expr: |
          max by (node) (up{proxy="sluice"}) == 0 and on () max(up{proxy="sluice"}) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The agent on {{ $labels.node }} does not answer, so that node's routing may be frozen.
          runbook: docs/runbook.md#sluicedown

      # A healthy watch that has nothing to say is renewed within 150 s.
      - alert: SluiceDataStale
        expr: |
          max by (node) (sluice_data_age_seconds{proxy="sluice"}) > 300
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The agent on {{ $labels.node }} has not heard from the API server for {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#sluicedatastale

      # No progress alone is a quiet cluster, and waiting work alone is a busy one.
      - alert: SluiceStalled
        expr: |
          max by (node) (changes(kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice"}[5m])) == 0
          and on (node) (
            kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{proxy="sluice"}
              > kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice"}
            or kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice"} == 0
            or kubeproxy_sync_proxy_rules_endpoint_changes_pending{proxy="sluice"} > 0
            or kubeproxy_sync_proxy_rules_service_changes_pending{proxy="sluice"} > 0
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Changes do not reach the kernel on {{ $labels.node }}.
          runbook: docs/runbook.md#sluicestalled

      # One slow batch leaves the window long before this fires.
      - alert: SluiceSlow
        expr: |
          node:sluice_apply_latency_seconds:p99_rate5m > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: On {{ $labels.node }}, one change in a hundred takes {{ $value | humanizeDuration }} or more to apply.
          runbook: docs/runbook.md#sluiceslow

      # A firewall's reload causes one burst of repairs, which needs nobody.
      - alert: SluiceKeepsRepairing
        expr: |
          sum by (node, cause) (increase(sluice_repairs_total{proxy="sluice"}[15m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The table on {{ $labels.node }} needs repair again and again ({{ $labels.cause }}).
          runbook: docs/runbook.md#sluicekeepsrepairing

      - alert: SluiceNodeProblem
        expr: |
          max by (node, kind) (sluice_problems{proxy="sluice", kind=~"kernel|set_aside|bind"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The agent on {{ $labels.node }} has a lasting problem of the kind {{ $labels.kind }}.
          runbook: docs/runbook.md#sluicenodeproblem

      # Every node sees the same objects, so this is one alert for the cluster.
      - alert: SluiceObjectProblem
        expr: |
          max by (kind) (sluice_problems{proxy="sluice", kind=~"conflict|unreadable"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A Service is not routed as it is written ({{ $labels.kind }}).
          runbook: docs/runbook.md#sluiceobjectproblem

      # The API withdraws a dead endpoint within minutes. The mean bridges a suspension's renewal.
      - alert: SluiceEndpointSuspended
        expr: |
          max by (mode) (avg_over_time(sluice_failover_suspended_endpoints{proxy="sluice"}[5m])) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: An endpoint is ready by the API's account, and dead for some node (failover mode {{ $labels.mode }}).
          runbook: docs/runbook.md#sluiceendpointsuspended

      # The mean, because the controller manager's buckets are a factor of ten apart.
      - alert: SluiceUpstreamSlow
        expr: |
          sum(rate(workqueue_queue_duration_seconds_sum{name="endpoint_slice"}[5m]))
            / sum(rate(workqueue_queue_duration_seconds_count{name="endpoint_slice"}[5m])) > 10
          or max(workqueue_longest_running_processor_seconds{name="endpoint_slice"}) > 60
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The EndpointSlice controller is {{ $value | humanizeDuration }} behind, and every node with it.
          runbook: docs/runbook.md#sluiceupstreamslow
