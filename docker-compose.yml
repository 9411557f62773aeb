# On a GPU: docker compose up
# On a CPU: docker compose --profile cpu up cpu

x-server: &server
  build: .
  ports:
    - "127.0.0.1:8000:8000"
  environment:
    REDPOLL_MODEL: ${REDPOLL_MODEL:-}
    REDPOLL_API_KEY: ${REDPOLL_API_KEY:-}
    REDPOLL_MAX_CONTEXT: ${REDPOLL_MAX_CONTEXT:-}
    REDPOLL_CACHE_TOKENS: ${REDPOLL_CACHE_TOKENS:-}
    REDPOLL_QUANTIZE: ${REDPOLL_QUANTIZE:-}
    REDPOLL_GPU_MEMORY_FRACTION: ${REDPOLL_GPU_MEMORY_FRACTION:-}
    REDPOLL_TRUNCATE: ${REDPOLL_TRUNCATE:-}
    HF_TOKEN: ${HF_TOKEN:-}
    # Safe only because the port is published on loopback. A key, if given, is still required.
    REDPOLL_ALLOW_ANONYMOUS: "true"
  volumes:
    - data:/data
  read_only: true
  tmpfs:
    - /tmp
  cap_drop: [ALL]
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # open requests get 30 s

services:
  gpu:
    <<: *server
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  cpu:
    <<: *server
    profiles: [cpu]

volumes:
  data:
