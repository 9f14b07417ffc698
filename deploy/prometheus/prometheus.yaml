# A Prometheus for one server on this machine, whose status port is 8001.
global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: vllm-up
    static_configs:
      - targets: ["127.0.0.1:8001"]
