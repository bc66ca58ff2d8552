# Scrapes Midwatch and evaluates its rules. Merge these keys into your own Prometheus settings.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - prometheus-rules.yml

scrape_configs:
  # The rules and the dashboard look for this job name.
  - job_name: midwatch
    static_configs:
      - targets: ["127.0.0.1:9464"]
    # From another machine, /metrics needs the daemon's token:
    # authorization:
    #   credentials_file: /etc/prometheus/midwatch-token

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
