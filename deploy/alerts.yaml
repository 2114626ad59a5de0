# Prometheus alert rules for Stoker. List this file under rule_files in prometheus.yml.
# `promtool test rules alerts_test.yaml` tests them. The thresholds are starting points.
groups:
  - name: stoker-availability
    rules:
      - alert: StokerDown
        expr: up == 0 and on (job, instance) last_over_time(stoker_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. If it exited, its log names the cause."

      # The cache's configuration is exported once the model has loaded.
      - alert: StokerNoWorker
        expr: stoker_worker_up == 0 and on (job, instance) vllm:cache_config_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no worker, so requests wait. See its log."

      - alert: StokerStillLoading
        expr: stoker_worker_up == 0 unless on (job, instance) vllm:cache_config_info
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not loaded its model. Check its download and disk."

      - alert: StokerReplicaDown
        expr: 0 < stoker_replicas_up < max_over_time(stoker_replicas_up[1h])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a replica. See its log."

      - alert: StokerRequestsFailing
        expr: |
          sum by (job, instance) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
            / sum by (job, instance) (rate(vllm:request_success_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests to {{ $labels.instance }} end with an error. See its log."

  - name: stoker-recovery
    rules:
      - alert: StokerWorkerRestarting
        expr: sum by (job, instance) (increase(stoker_worker_restarts_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.instance }} keeps restarting. See its incident files."

      - alert: StokerOutOfMemory
        expr: increase(stoker_worker_restarts_total{reason="out_of_memory"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.instance }} ran out of memory. Shrink its KV cache."

      - alert: StokerPoisonRequest
        expr: increase(stoker_requests_convicted_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A request crashes workers of {{ $labels.instance }}. Report its incident file."

      - alert: StokerRecomputing
        expr: |
          rate(stoker_recomputed_prompt_tokens_total[10m])
            > 0.25 * rate(vllm:prompt_tokens_total[10m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps computing prompts again. Enlarge its KV cache."

  - name: stoker-capacity
    rules:
      - alert: StokerRejectingRequests
        expr: rate(vllm:admission_rejections_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} returns 503 at its {{ $labels.reason }}. Add servers."

      - alert: StokerLongQueue
        expr: histogram_quantile(0.95, rate(vllm:request_queue_time_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over 10 s to start at {{ $labels.instance }}. Add servers."

      - alert: StokerOutOfFiles
        expr: increase(stoker_overflow_connections_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses connections. Raise its limit of open files."

  - name: stoker-files
    rules:
      - alert: StokerKeyFileStale
        expr: stoker_api_key_file_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its key file, so removed keys still work."

      - alert: StokerLogLinesDropped
        expr: increase(stoker_log_lines_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops log lines. Check what reads its standard error."

  - name: stoker-kv
    rules:
      - alert: StokerStoreDown
        expr: stoker_store_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The KV store's process of {{ $labels.instance }} is down. See the log."

      - alert: StokerStoreTierSetAside
        expr: stoker_store_state{state="set_aside"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use {{ $labels.tier }}. Check that disk."

      - alert: StokerStoreCorruption
        expr: increase(stoker_store_corrupt_entries_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} read corrupt blocks from {{ $labels.tier }}."

      - alert: StokerTransfersFailing
        expr: |
          sum by (job, instance) (rate(stoker_kv_transfer_pulls_total{outcome!="complete"}[5m]))
            / sum by (job, instance) (rate(stoker_kv_transfer_pulls_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of KV transfers to {{ $labels.instance }} fail, and are recomputed."

      - alert: StokerPrefillMismatch
        expr: |
          rate(
            stoker_kv_transfer_tickets_total{outcome=~"other_keys|bad_signature|other_model"}[5m]
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} and a prefill server differ in secret or model."
