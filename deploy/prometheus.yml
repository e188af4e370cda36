global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Docker's DNS has a record for each replica of the service.
  - job_name: jitney-workers
    dns_sd_configs:
      - names: [workers]
        type: A
        port: 9464
        refresh_interval: 5s

  - job_name: jitney-exporter
    static_configs:
      - targets: ["exporter:9464"]
