# For daemons started with --prometheus 9464. To scrape from another host, start them with 0.0.0.0:9464.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: sysmon
    static_configs:
      - targets: ["127.0.0.1:9464"]
