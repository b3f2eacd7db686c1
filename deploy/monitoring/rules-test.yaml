# Run with `promtool test rules`. Series have one sample a minute.
rule_files: [../chart/files/rules.yaml]
tests:
  - name: One agent is down, and another restarts
    interval: 1m
    input_series:
      - series: 'up{proxy="sluice", node="dead"}'
        values: 1 0x20
      - series: 'up{proxy="sluice", node="restarting"}'
        values: 1 0 0 0 1x17
      - series: 'up{proxy="sluice", node="well"}'
        values: 1x21
      - series: 'up{job="kube-proxy", node="other"}'
        values: 0x21
    alert_rule_test:
      - {eval_time: 10m, alertname: SluiceDown, exp_alerts: []}
      - eval_time: 11m
        alertname: SluiceDown
        exp_alerts:
          - exp_labels: {severity: warning, node: dead}
            exp_annotations:
              summary: The agent on dead does not answer, so that node's routing may be frozen.
              runbook: docs/runbook.md#sluicedown
      - {eval_time: 20m, alertname: SluiceAbsent, exp_alerts: []}

  - name: All agents are down
    interval: 1m
    input_series:
      - series: 'up{proxy="sluice", node="a"}'
        values: 1 0x20
      - series: 'up{proxy="sluice", node="b"}'
        values: 1 0x20
    alert_rule_test:
      - {eval_time: 10m, alertname: SluiceAbsent, exp_alerts: []}
      - eval_time: 11m
        alertname: SluiceAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus reaches no Sluice agent.
              runbook: docs/runbook.md#sluiceabsent
      - {eval_time: 20m, alertname: SluiceDown, exp_alerts: []}

  - name: Only kube-proxy is scraped
    interval: 1m
    input_series:
      - series: 'up{job="kube-proxy", node="other"}'
        values: 1x20
    alert_rule_test:
      - eval_time: 11m
        alertname: SluiceAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus reaches no Sluice agent.
              runbook: docs/runbook.md#sluiceabsent

  - name: One watch is cut off, others are quiet or outlast a short outage
    interval: 1m
    input_series:
      - series: 'sluice_data_age_seconds{proxy="sluice", node="cut", resource="endpointslices"}'
        values: 0+60x10
      - series: 'sluice_data_age_seconds{proxy="sluice", node="cut", resource="services"}'
        values: 10x10
      - series: 'sluice_data_age_seconds{proxy="sluice", node="quiet", resource="services"}'
        values: 30 90 150 30 90 150 30 90 150 30 90
      - series: 'sluice_data_age_seconds{proxy="sluice", node="back", resource="services"}'
        values: 0+60x7 0 60 0
    alert_rule_test:
      - {eval_time: 7m, alertname: SluiceDataStale, exp_alerts: []}
      - eval_time: 8m
        alertname: SluiceDataStale
        exp_alerts:
          - exp_labels: {severity: critical, node: cut}
            exp_annotations:
              summary: The agent on cut has not heard from the API server for 8m 0s.
              runbook: docs/runbook.md#sluicedatastale

  - name: Agents that are idle or busy have not stalled
    interval: 1m
    input_series:
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice", node="idle", ip_family="IPv4"}'
        values: 100x20
      - series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{proxy="sluice", node="idle", ip_family="IPv4"}'
        values: 99x20
      - series: 'kubeproxy_sync_proxy_rules_endpoint_changes_pending{proxy="sluice", node="idle"}'
        values: 0x20
      - series: 'kubeproxy_sync_proxy_rules_service_changes_pending{proxy="sluice", node="idle"}'
        values: 0x20
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice", node="busy", ip_family="IPv4"}'
        values: 100+60x20
      - series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{proxy="sluice", node="busy", ip_family="IPv4"}'
        values: 101+60x20
      - series: 'kubeproxy_sync_proxy_rules_endpoint_changes_pending{proxy="sluice", node="busy"}'
        values: 200x20
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice", node="starting", ip_family="IPv4"}'
        values: 0 0 0 200x17
      - series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{proxy="sluice", node="starting", ip_family="IPv4"}'
        values: 0 0 0 199x17
    alert_rule_test:
      - {eval_time: 5m, alertname: SluiceStalled, exp_alerts: []}
      - {eval_time: 20m, alertname: SluiceStalled, exp_alerts: []}

  - name: Agents that fail to write, never began, or take no events have stalled
    interval: 1m
    input_series:
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice", node="failing", ip_family="IPv4"}'
        values: 100x20
      - series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{proxy="sluice", node="failing", ip_family="IPv4"}'
        values: 160+60x20
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice", node="unborn", ip_family="IPv4"}'
        values: 0x20
      - series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{proxy="sluice", node="unborn", ip_family="IPv4"}'
        values: 0x20
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice", node="slices", ip_family="IPv4"}'
        values: 100x20
      - series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{proxy="sluice", node="slices", ip_family="IPv4"}'
        values: 99x20
      - series: 'kubeproxy_sync_proxy_rules_endpoint_changes_pending{proxy="sluice", node="slices"}'
        values: 3x20
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{proxy="sluice", node="services", ip_family="IPv4"}'
        values: 100x20
      - series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{proxy="sluice", node="services", ip_family="IPv4"}'
        values: 99x20
      - series: 'kubeproxy_sync_proxy_rules_service_changes_pending{proxy="sluice", node="services"}'
        values: 1x20
    alert_rule_test:
      - {eval_time: 4m, alertname: SluiceStalled, exp_alerts: []}
      - eval_time: 5m
        alertname: SluiceStalled
        exp_alerts:
          - exp_labels: {severity: critical, node: failing}
            exp_annotations:
              summary: Changes do not reach the kernel on failing.
              runbook: docs/runbook.md#sluicestalled
          - exp_labels: {severity: critical, node: unborn}
            exp_annotations:
              summary: Changes do not reach the kernel on unborn.
              runbook: docs/runbook.md#sluicestalled
          - exp_labels: {severity: critical, node: slices}
            exp_annotations:
              summary: Changes do not reach the kernel on slices.
              runbook: docs/runbook.md#sluicestalled
          - exp_labels: {severity: critical, node: services}
            exp_annotations:
              summary: Changes do not reach the kernel on services.
              runbook: docs/runbook.md#sluicestalled

  - name: One node is slow, one was slow once, one is fast, and one is idle
    interval: 1m
    input_series:
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="slow", le="1"}'
        values: 0+98x30
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="slow", le="3"}'
        values: 0+100x30
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="slow", le="+Inf"}'
        values: 0+100x30
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="once", le="1"}'
        values: 0x30
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="once", le="3"}'
        values: 0 50x29
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="once", le="+Inf"}'
        values: 0 50x29
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="fast", le="1"}'
        values: 0+100x30
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="fast", le="3"}'
        values: 0+100x30
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="fast", le="+Inf"}'
        values: 0+100x30
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="idle", le="1"}'
        values: 5x30
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="idle", le="3"}'
        values: 5x30
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="idle", le="+Inf"}'
        values: 5x30
    alert_rule_test:
      - {eval_time: 15m, alertname: SluiceSlow, exp_alerts: []}
      - eval_time: 16m
        alertname: SluiceSlow
        exp_alerts:
          - exp_labels: {severity: warning, node: slow}
            exp_annotations:
              summary: On slow, one change in a hundred takes 2s or more to apply.
              runbook: docs/runbook.md#sluiceslow

  - name: Latencies are recorded, without kube-proxy's
    interval: 1m
    input_series:
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="a", le="1"}'
        values: 0+5880x10
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="a", le="3"}'
        values: 0+6000x10
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="a", le="+Inf"}'
        values: 0+6000x10
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="b", le="1"}'
        values: 0+6000x10
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="b", le="3"}'
        values: 0+6000x10
      - series: 'sluice_apply_latency_seconds_bucket{proxy="sluice", node="b", le="+Inf"}'
        values: 0+6000x10
      - series: 'kubeproxy_network_programming_duration_seconds_bucket{proxy="sluice", node="a", le="1"}'
        values: 0+5880x10
      - series: 'kubeproxy_network_programming_duration_seconds_bucket{proxy="sluice", node="a", le="3"}'
        values: 0+6000x10
      - series: 'kubeproxy_network_programming_duration_seconds_bucket{proxy="sluice", node="a", le="+Inf"}'
        values: 0+6000x10
      - series: 'kubeproxy_network_programming_duration_seconds_bucket{job="kube-proxy", le="+Inf"}'
        values: 0+6000x10
    promql_expr_test:
      - expr: round(node:sluice_apply_latency_seconds:p99_rate5m * 1000)
        eval_time: 10m
        exp_samples:
          - {labels: '{node="a"}', value: 2000}
          - {labels: '{node="b"}', value: 990}
      - expr: round(cluster:sluice_apply_latency_seconds_bucket:rate5m)
        eval_time: 10m
        exp_samples:
          - {labels: '{le="1"}', value: 198}
          - {labels: '{le="3"}', value: 200}
          - {labels: '{le="+Inf"}', value: 200}
      - expr: round(cluster:sluice_network_programming_duration_seconds:p99_rate5m * 1000)
        eval_time: 10m
        exp_samples:
          - {labels: '{}', value: 2000}

  - name: One table is flushed every ten minutes, and another in one burst
    interval: 1m
    input_series:
      - series: 'sluice_repairs_total{proxy="sluice", node="fought", cause="tampering"}'
        values: 0 1x9 2x9 3x9 4x9
      - series: 'sluice_repairs_total{proxy="sluice", node="fought", cause="audit"}'
        values: 0x40
      - series: 'sluice_repairs_total{proxy="sluice", node="reloaded", cause="tampering"}'
        values: 0 12x39
    alert_rule_test:
      - {eval_time: 30m, alertname: SluiceKeepsRepairing, exp_alerts: []}
      - eval_time: 31m
        alertname: SluiceKeepsRepairing
        exp_alerts:
          - exp_labels: {severity: warning, node: fought, cause: tampering}
            exp_annotations:
              summary: The table on fought needs repair again and again (tampering).
              runbook: docs/runbook.md#sluicekeepsrepairing

  - name: Problems that last, that pass, and that only the dashboard shows
    interval: 1m
    input_series:
      - series: 'sluice_problems{proxy="sluice", node="a", kind="kernel"}'
        values: 1x30
      - series: 'sluice_problems{proxy="sluice", node="a", kind="set_aside"}'
        values: 1x30
      - series: 'sluice_problems{proxy="sluice", node="a", kind="bind"}'
        values: 1x30
      - series: 'sluice_problems{proxy="sluice", node="a", kind="conflict"}'
        values: 1x30
      - series: 'sluice_problems{proxy="sluice", node="a", kind="unreadable"}'
        values: 1x30
      - series: 'sluice_problems{proxy="sluice", node="a", kind="value"}'
        values: 1x30
      - series: 'sluice_problems{proxy="sluice", node="a", kind="preflight"}'
        values: 1x30
      - series: 'sluice_problems{proxy="sluice", node="b", kind="conflict"}'
        values: 1x30
      - series: 'sluice_problems{proxy="sluice", node="b", kind="bind"}'
        values: 1x8 0x21
      - series: 'sluice_problems{proxy="sluice", node="b", kind="kernel"}'
        values: 0x30
    alert_rule_test:
      - {eval_time: 9m, alertname: SluiceNodeProblem, exp_alerts: []}
      - eval_time: 10m
        alertname: SluiceNodeProblem
        exp_alerts:
          - exp_labels: {severity: warning, node: a, kind: kernel}
            exp_annotations:
              summary: The agent on a has a lasting problem of the kind kernel.
              runbook: docs/runbook.md#sluicenodeproblem
          - exp_labels: {severity: warning, node: a, kind: set_aside}
            exp_annotations:
              summary: The agent on a has a lasting problem of the kind set_aside.
              runbook: docs/runbook.md#sluicenodeproblem
          - exp_labels: {severity: warning, node: a, kind: bind}
            exp_annotations:
              summary: The agent on a has a lasting problem of the kind bind.
              runbook: docs/runbook.md#sluicenodeproblem
      - {eval_time: 29m, alertname: SluiceObjectProblem, exp_alerts: []}
      - eval_time: 30m
        alertname: SluiceObjectProblem
        exp_alerts:
          - exp_labels: {severity: warning, kind: conflict}
            exp_annotations:
              summary: A Service is not routed as it is written (conflict).
              runbook: docs/runbook.md#sluiceobjectproblem
          - exp_labels: {severity: warning, kind: unreadable}
            exp_annotations:
              summary: A Service is not routed as it is written (unreadable).
              runbook: docs/runbook.md#sluiceobjectproblem

  - name: The controller has a backlog
    interval: 1m
    input_series:
      - series: 'workqueue_queue_duration_seconds_sum{name="endpoint_slice"}'
        values: 0+1800x20
      - series: 'workqueue_queue_duration_seconds_count{name="endpoint_slice"}'
        values: 0+60x20
      - series: 'workqueue_longest_running_processor_seconds{name="endpoint_slice"}'
        values: 0x20
    alert_rule_test:
      - {eval_time: 10m, alertname: SluiceUpstreamSlow, exp_alerts: []}
      - eval_time: 11m
        alertname: SluiceUpstreamSlow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The EndpointSlice controller is 30s behind, and every node with it.
              runbook: docs/runbook.md#sluiceupstreamslow

  - name: A worker of the controller hangs
    interval: 1m
    input_series:
      - series: 'workqueue_queue_duration_seconds_sum{name="endpoint_slice"}'
        values: 1x20
      - series: 'workqueue_queue_duration_seconds_count{name="endpoint_slice"}'
        values: 60x20
      - series: 'workqueue_longest_running_processor_seconds{name="endpoint_slice"}'
        values: 0+60x20
    alert_rule_test:
      - {eval_time: 11m, alertname: SluiceUpstreamSlow, exp_alerts: []}
      - eval_time: 12m
        alertname: SluiceUpstreamSlow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The EndpointSlice controller is 12m 0s behind, and every node with it.
              runbook: docs/runbook.md#sluiceupstreamslow

  - name: The controller keeps up, and another does not
    interval: 1m
    input_series:
      - series: 'workqueue_queue_duration_seconds_sum{name="endpoint_slice"}'
        values: 0+6x20
      - series: 'workqueue_queue_duration_seconds_count{name="endpoint_slice"}'
        values: 0+60x20
      - series: 'workqueue_longest_running_processor_seconds{name="endpoint_slice"}'
        values: 1x20
      - series: 'workqueue_queue_duration_seconds_sum{name="deployment"}'
        values: 0+1800x20
      - series: 'workqueue_queue_duration_seconds_count{name="deployment"}'
        values: 0+60x20
      - series: 'workqueue_longest_running_processor_seconds{name="deployment"}'
        values: 0+60x20
    alert_rule_test:
      - {eval_time: 20m, alertname: SluiceUpstreamSlow, exp_alerts: []}

  - name: An endpoint stays dead, and another is withdrawn in time
    interval: 1m
    input_series:
      - series: 'sluice_failover_suspended_endpoints{proxy="sluice", node="a", mode="enabled"}'
        values: 1x4 0 1x15
      - series: 'sluice_failover_suspended_endpoints{proxy="sluice", node="b", mode="enabled"}'
        values: 1x20
      - series: 'sluice_failover_suspended_endpoints{proxy="sluice", node="a", mode="observe"}'
        values: 40 40 0x18
    alert_rule_test:
      - {eval_time: 9m, alertname: SluiceEndpointSuspended, exp_alerts: []}
      - eval_time: 11m
        alertname: SluiceEndpointSuspended
        exp_alerts:
          - exp_labels: {severity: warning, mode: enabled}
            exp_annotations:
              summary: An endpoint is ready by the API's account, and dead for some node (failover mode enabled).
              runbook: docs/runbook.md#sluiceendpointsuspended
