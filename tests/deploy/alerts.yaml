# For `promtool test rules`.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a loss counts once the server has it
    interval: 1m
    input_series:
      - {series: 'vllm_up_loss{instance="a",setting="--max-model-len"}', values: 1x9}
      - {series: 'vllm_up_state{instance="a",state="ready"}', values: 0 0 1x7}
    alert_rule_test:
      - {eval_time: 1m, alertname: VllmUpLoss}
      - eval_time: 3m
        alertname: VllmUpLoss
        exp_alerts:
          - exp_labels: {instance: a, setting: --max-model-len, severity: warning}
            exp_annotations: {summary: "a serves with less than it asked for: --max-model-len"}

  - name: a death that was scraped once fires for 15 minutes
    interval: 1m
    input_series:
      - {series: 'vllm_up_last_death_timestamp_seconds{instance="a",cause="hang"}', values: _ _ 100 stale}
      - {series: 'vllm_up_last_death_timestamp_seconds{instance="yesterday",cause="hang"}', values: -86400x20}
    alert_rule_test:
      - {eval_time: 1m, alertname: VllmUpDied}
      - eval_time: 10m
        alertname: VllmUpDied
        exp_alerts:
          - exp_labels: {instance: a, cause: hang, severity: warning}
            exp_annotations: {summary: "a died while serving: hang"}
      - {eval_time: 17m, alertname: VllmUpDied}

  - name: a failed start fires through the pauses of a crash loop, until one works
    interval: 1m
    input_series:
      - {series: 'vllm_up_last_failed_start_timestamp_seconds{instance="a",cause="shm"}', values: _ 30 stale _x4 30x5}
      - {series: 'vllm_up_state{instance="a",state="ready"}', values: _ 0 stale _x4 0 1x4}
    alert_rule_test:
      - eval_time: 5m
        alertname: VllmUpStartFailed
        exp_alerts:
          - exp_labels: {instance: a, cause: shm, severity: critical}
            exp_annotations: {summary: "a could not start: shm"}
      - {eval_time: 9m, alertname: VllmUpStartFailed}

  - name: three new launchers in an hour
    interval: 1m
    input_series:
      - {series: 'vllm_up_elapsed_seconds{instance="a"}', values: 500 10 70 10 70 10 70}
    alert_rule_test:
      - {eval_time: 4m, alertname: VllmUpRestarting}
      - eval_time: 6m
        alertname: VllmUpRestarting
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a has been started again 3 times in an hour"}

  - name: only our own targets count as down, and not for one restart
    interval: 1m
    input_series:
      - {series: 'up{instance="a",job="prod/vllm-up"}', values: 1 0 1 0x9}
      - {series: 'up{instance="b",job="other"}', values: 0x12}
    alert_rule_test:
      - {eval_time: 4m, alertname: VllmUpDown}
      - eval_time: 6m
        alertname: VllmUpDown
        exp_alerts:
          - exp_labels: {instance: a, job: prod/vllm-up, severity: critical}
            exp_annotations: {summary: "a does not answer"}

  - name: a hang
    interval: 1m
    input_series:
      - {series: 'vllm_up_phase{instance="a",phase="serving"}', values: 1 stale _ 1}
      - {series: 'vllm_up_phase{instance="a",phase="hung"}', values: _ 1 1 stale}
    alert_rule_test:
      - eval_time: 2m
        alertname: VllmUpHung
        exp_alerts:
          - exp_labels: {instance: a, phase: hung, severity: critical}
            exp_annotations: {summary: "The engine of a seems hung"}
      - {eval_time: 4m, alertname: VllmUpHung}

  - name: a slow start
    interval: 1m
    input_series:
      - {series: 'vllm_up_state{instance="a",state="starting"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: VllmUpSlowStart}
      - eval_time: 31m
        alertname: VllmUpSlowStart
        exp_alerts:
          - exp_labels: {instance: a, state: starting, severity: warning}
            exp_annotations: {summary: "a has been starting for 30 minutes"}

  - name: a launcher that is kept from acting
    interval: 1m
    input_series:
      - {series: 'vllm_up_not_done{instance="a",action="end"}', values: 1x5}
      - {series: 'vllm_up_mode{instance="b",mode="disabled"}', values: 1x70}
      - {series: 'vllm_up_mode{instance="a",mode="disabled"}', values: 0x70}
    alert_rule_test:
      - eval_time: 1m
        alertname: VllmUpWouldAct
        exp_alerts:
          - exp_labels: {instance: a, action: end, severity: info}
            exp_annotations: {summary: "But for --up-observe, a would have acted: end"}
      - {eval_time: 59m, alertname: VllmUpDisabled}
      - eval_time: 61m
        alertname: VllmUpDisabled
        exp_alerts:
          - exp_labels: {instance: b, mode: disabled, severity: info}
            exp_annotations: {summary: "b still runs with VLLMUP_DISABLE=1"}
