# Has the Prometheus Operator scrape the status port of the pods in docker/kubernetes,
# ready or not.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  # The job is named after it, and the alert VllmUpDown goes by that.
  name: vllm-up
spec:
  selector:
    matchExpressions:
      - {key: app, operator: In, values: [llm, llm-nodes]}
  podMetricsEndpoints:
    # A start that fails may be over in half a minute.
    - {port: status, path: /metrics, interval: 10s}
