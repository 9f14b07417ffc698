# Alert rules for the launcher's status port. Name the scrape job vllm-up.
groups:
  - name: vllm-up
    rules:
      - alert: VllmUpLoss
        expr: vllm_up_loss == 1 and on (job, instance) vllm_up_state{state="ready"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves with less than it asked for: {{ $labels.setting }}"

      # The next launcher tells of these two. It may be gone again by now, so they look back.
      - alert: VllmUpDied
        expr: time() - max_over_time(vllm_up_last_death_timestamp_seconds[15m]) < 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} died while serving: {{ $labels.cause }}"
      - alert: VllmUpStartFailed
        expr: >-
          time() - max_over_time(vllm_up_last_failed_start_timestamp_seconds[15m]) < 900
          unless on (job, instance) vllm_up_state{state="ready"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not start: {{ $labels.cause }}"

      # This also sees a launcher that was killed, or is disabled, and so has left no cause.
      - alert: VllmUpRestarting
        expr: resets(vllm_up_elapsed_seconds[1h]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has been started again {{ $value }} times in an hour"
      - alert: VllmUpDown
        expr: up{job=~"(.*/)?vllm-up"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: VllmUpHung
        expr: vllm_up_phase{phase="hung"} == 1
        labels: {severity: critical}
        annotations:
          summary: "The engine of {{ $labels.instance }} seems hung"
      - alert: VllmUpSlowStart
        expr: vllm_up_state{state="starting"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been starting for 30 minutes"

      - alert: VllmUpWouldAct
        expr: vllm_up_not_done == 1
        labels: {severity: info}
        annotations:
          summary: "But for --up-observe, {{ $labels.instance }} would have acted: {{ $labels.action }}"
      - alert: VllmUpDisabled
        expr: vllm_up_mode{mode="disabled"} == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} still runs with VLLMUP_DISABLE=1"
