scrape_configs:
  - job_name: feedline
    scrape_interval: 5s
    static_configs:
      - targets: ["127.0.0.1:9770"]
