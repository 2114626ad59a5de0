# Tests of alerts.yaml, for `promtool test rules`. In each, only the instance "bad" must alert.
rule_files: [alerts.yaml]
tests:
  - name: Only a Stoker that stays down counts, not a restart or another kind of target
    interval: 1m
    input_series:
      - series: up{instance="bad"}
        values: 1 0x9
      - series: stoker_build_info{instance="bad"}
        values: 1 stale
      - series: up{instance="good"}
        values: 1 1 1 1 0 1
      - series: stoker_build_info{instance="good"}
        values: 1x5
      - series: up{instance="other"}
        values: 0x9
    alert_rule_test:
      - alertname: StokerDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: bad does not answer. If it exited, its log names the cause.

  - name: A short recovery and a load are not the loss of a worker
    interval: 1m
    input_series:
      - series: stoker_worker_up{instance="bad"}
        values: 1 0x9
      - series: vllm:cache_config_info{instance="bad"}
        values: 1x9
      - series: stoker_worker_up{instance="good"}
        values: 1 1 1 1 0 1
      - series: vllm:cache_config_info{instance="good"}
        values: 1x9
      - series: stoker_worker_up{instance="loading"}
        values: 0x9
    alert_rule_test:
      - alertname: StokerNoWorker
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: bad has no worker, so requests wait. See its log.

  - name: A load may take half an hour
    interval: 1m
    input_series:
      - series: stoker_worker_up{instance="bad"}
        values: 0x40
      - series: stoker_worker_up{instance="good"}
        values: _x20 0x20
    alert_rule_test:
      - alertname: StokerStillLoading
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad has not loaded its model. Check its download and disk.

  - name: A server has fewer replicas than it had
    interval: 1m
    input_series:
      - series: stoker_replicas_up{instance="bad"}
        values: 2 1x9
      - series: stoker_replicas_up{instance="good"}
        values: 0 1x9
    alert_rule_test:
      - alertname: StokerReplicaDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad has lost a replica. See its log.

  - name: Errors count, and clients' aborts do not
    interval: 1m
    input_series:
      - series: vllm:request_success_total{instance="bad", finished_reason="error"}
        values: 0+1x20
      - series: vllm:request_success_total{instance="bad", finished_reason="stop"}
        values: 0+9x20
      - series: vllm:request_success_total{instance="good", finished_reason="error"}
        values: 0+1x20
      - series: vllm:request_success_total{instance="good", finished_reason="abort"}
        values: 0+99x20
    alert_rule_test:
      - alertname: StokerRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: Over 5% of requests to bad end with an error. See its log.

  - name: Three restarts of any kind count, and two do not
    interval: 1m
    input_series:
      - series: stoker_worker_restarts_total{instance="bad", reason="crash"}
        values: 0x20 2x20
      - series: stoker_worker_restarts_total{instance="bad", reason="hang"}
        values: 0x20 1x20
      - series: stoker_worker_restarts_total{instance="good", reason="crash"}
        values: 0x20 2x20
    alert_rule_test:
      - alertname: StokerWorkerRestarting
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The worker of bad keeps restarting. See its incident files.

  - name: One restart for memory counts
    interval: 1m
    input_series:
      - series: stoker_worker_restarts_total{instance="bad", reason="out_of_memory"}
        values: 0x4 1x9
      - series: stoker_worker_restarts_total{instance="good", reason="crash"}
        values: 0x4 1x9
    alert_rule_test:
      - alertname: StokerOutOfMemory
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: bad, reason: out_of_memory, severity: warning}
            exp_annotations:
              summary: The worker of bad ran out of memory. Shrink its KV cache.

  - name: Only a recent poison request counts
    interval: 1m
    input_series:
      - series: stoker_requests_convicted_total{instance="bad"}
        values: 0x4 1x60
      - series: stoker_requests_convicted_total{instance="good"}
        values: 3x60
    alert_rule_test:
      - alertname: StokerPoisonRequest
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: A request crashes workers of bad. Report its incident file.

  - name: One recovery's recomputing does not count
    interval: 1m
    input_series:
      - series: stoker_recomputed_prompt_tokens_total{instance="bad"}
        values: 0+50x30
      - series: vllm:prompt_tokens_total{instance="bad"}
        values: 0+100x30
      - series: stoker_recomputed_prompt_tokens_total{instance="good"}
        values: 0x14 9000x15
      - series: vllm:prompt_tokens_total{instance="good"}
        values: 0+100x30
    alert_rule_test:
      - alertname: StokerRecomputing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad keeps computing prompts again. Enlarge its KV cache.

  - name: One burst of rejections does not count
    interval: 1m
    input_series:
      - series: vllm:admission_rejections_total{instance="bad", reason="max_queue_time"}
        values: 0+1x20
      - series: vllm:admission_rejections_total{instance="good", reason="max_queue_time"}
        values: 0x12 500x9
    alert_rule_test:
      - alertname: StokerRejectingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, reason: max_queue_time, severity: warning}
            exp_annotations:
              summary: bad returns 503 at its max_queue_time. Add servers.

  - name: More than one request in twenty waits long
    interval: 1m
    input_series:
      - series: vllm:request_queue_time_seconds_bucket{instance="bad", le="10.0"}
        values: 0+90x20
      - series: vllm:request_queue_time_seconds_bucket{instance="bad", le="15.0"}
        values: 0+100x20
      - series: vllm:request_queue_time_seconds_bucket{instance="bad", le="+Inf"}
        values: 0+100x20
      - series: vllm:request_queue_time_seconds_bucket{instance="good", le="10.0"}
        values: 0+99x20
      - series: vllm:request_queue_time_seconds_bucket{instance="good", le="15.0"}
        values: 0+100x20
      - series: vllm:request_queue_time_seconds_bucket{instance="good", le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - alertname: StokerLongQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Requests wait over 10 s to start at bad. Add servers.

  - name: Only a recent overflow counts
    interval: 1m
    input_series:
      - series: stoker_overflow_connections_total{instance="bad"}
        values: 0x4 1x60
      - series: stoker_overflow_connections_total{instance="good"}
        values: 3x60
    alert_rule_test:
      - alertname: StokerOutOfFiles
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad refuses connections. Raise its limit of open files.

  - name: A file that is soon repaired does not count
    interval: 1m
    input_series:
      - series: stoker_api_key_file_stale{instance="bad"}
        values: 0 1x9
      - series: stoker_api_key_file_stale{instance="good"}
        values: 0x6 1 1 0
    alert_rule_test:
      - alertname: StokerKeyFileStale
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad cannot use its key file, so removed keys still work.

  - name: Only recently dropped lines count
    interval: 1m
    input_series:
      - series: stoker_log_lines_dropped_total{instance="bad"}
        values: 0x4 1x60
      - series: stoker_log_lines_dropped_total{instance="good"}
        values: 3x60
    alert_rule_test:
      - alertname: StokerLogLinesDropped
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad drops log lines. Check what reads its standard error.

  - name: A restart of the store does not count
    interval: 1m
    input_series:
      - series: stoker_store_up{instance="bad"}
        values: 1 0x9
      - series: stoker_store_up{instance="good"}
        values: 1x7 0 1
    alert_rule_test:
      - alertname: StokerStoreDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The KV store's process of bad is down. See the log.

  - name: A tier may be read-only
    interval: 1m
    input_series:
      - series: stoker_store_state{instance="bad", tier="/kv", state="set_aside"}
        values: 1x20
      - series: stoker_store_state{instance="good", tier="/kv", state="read-only"}
        values: 1x20
    alert_rule_test:
      - alertname: StokerStoreTierSetAside
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, tier: /kv, state: set_aside, severity: warning}
            exp_annotations:
              summary: bad cannot use /kv. Check that disk.

  - name: Only recent corruption counts
    interval: 1m
    input_series:
      - series: stoker_store_corrupt_entries_total{instance="bad", tier="/kv"}
        values: 0x4 1x60
      - series: stoker_store_corrupt_entries_total{instance="good", tier="/kv"}
        values: 3x60
    alert_rule_test:
      - alertname: StokerStoreCorruption
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: bad, tier: /kv, severity: warning}
            exp_annotations:
              summary: bad read corrupt blocks from /kv.

  - name: A few transfers may be late
    interval: 1m
    input_series:
      - series: stoker_kv_transfer_pulls_total{instance="bad", outcome="unreachable"}
        values: 0+2x20
      - series: stoker_kv_transfer_pulls_total{instance="bad", outcome="complete"}
        values: 0+8x20
      - series: stoker_kv_transfer_pulls_total{instance="good", outcome="late"}
        values: 0+1x20
      - series: stoker_kv_transfer_pulls_total{instance="good", outcome="complete"}
        values: 0+99x20
    alert_rule_test:
      - alertname: StokerTransfersFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Over 10% of KV transfers to bad fail, and are recomputed.

  - name: A change of keys may reach two servers a little apart
    interval: 1m
    input_series:
      - series: stoker_kv_transfer_tickets_total{instance="bad", outcome="other_keys"}
        values: 0+1x20
      - series: stoker_kv_transfer_tickets_total{instance="good", outcome="other_keys"}
        values: 0x12 50x9
    alert_rule_test:
      - alertname: StokerPrefillMismatch
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, outcome: other_keys, severity: warning}
            exp_annotations:
              summary: bad and a prefill server differ in secret or model.
