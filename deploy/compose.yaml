# A broker and producers for the pipeline.py in PIPELINE_DIR. The broker makes the key at its first start.
#   PIPELINE_DIR=$PWD docker compose -f deploy/compose.yaml up --scale producer=4
# Trainers join the compose network, mount the `key` volume, and read from broker:7700.
name: feedline

x-feedline: &feedline
  image: feedline:0.1.0
  build: { context: .., dockerfile: deploy/Dockerfile }
  init: true
  restart: unless-stopped

services:
  broker:
    <<: *feedline
    command: [broker, --bind, "0.0.0.0:7700", --state, /var/lib/feedline, --metrics, "0.0.0.0:9770"]
    volumes: ["state:/var/lib/feedline", "key:/etc/feedline"]
    ports: ["127.0.0.1:9770:9770"]
    healthcheck:
      test: [CMD, feedline, status, --json]
      interval: 10s
  producer:
    <<: *feedline
    command: [produce, "pipeline.py:train"]
    environment: { FEEDLINE_BROKER: "broker:7700" }
    volumes: ["${PIPELINE_DIR:?name the folder that holds pipeline.py}:/app:ro", "key:/etc/feedline:ro"]
    cpus: 2 # The number of workers follows this, and the buffer's size follows the memory.
    mem_limit: 4g

volumes:
  state:
  key:
