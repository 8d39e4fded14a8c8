# prometheus --config.file=config/prometheus/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: mlx-swap
    # For a router with api_keys. It need not be an admin key.
    # authorization:
    #   credentials_file: mlx-swap.key
    static_configs:
      # Every router's own address, and a front's if there is one.
      - targets: ["127.0.0.1:8000"]
