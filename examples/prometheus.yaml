global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: omnifeed
    static_configs:
      - targets: ["omnifeed:9464"]
