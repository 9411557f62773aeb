# On a GPU: docker compose up
# On a CPU: docker compose --profile cpu up cpu

# A name with no value is passed on from the shell, or else from a file named .env beside this one.
x-settings: &settings
  HF_TOKEN:
  REDPOLL_CONFIG:
  REDPOLL_MODEL:
  REDPOLL_ALIAS:

  # Fixed: the published port reaches the server by one interface, and the health check by another.
  REDPOLL_HOST: 0.0.0.0
  # Always set, so that a config file cannot move the server away from the published port.
  REDPOLL_PORT: ${REDPOLL_PORT:-8000}
  REDPOLL_API_KEY:
  # Safe only because the port is published on loopback. A key, if given, is still required.
  REDPOLL_ALLOW_ANONYMOUS: ${REDPOLL_ALLOW_ANONYMOUS:-true}
  REDPOLL_ALLOWED_HOST:
  REDPOLL_CORS_ORIGIN:

  REDPOLL_MAX_CONTEXT:
  REDPOLL_CHAT_TEMPLATE:
  REDPOLL_TRUNCATE:

  REDPOLL_BACKEND:
  REDPOLL_DTYPE:
  REDPOLL_QUANTIZE:
  REDPOLL_DRAFT_MODEL:
  REDPOLL_SPECULATION:
  REDPOLL_CACHE_TOKENS:
  REDPOLL_STEP_TOKENS:
  REDPOLL_THREADS:
  REDPOLL_GPU_MEMORY_FRACTION:

  REDPOLL_MAX_REQUESTS:
  REDPOLL_CLIENT_TIMEOUT:
  REDPOLL_STEP_TIMEOUT:
  REDPOLL_DRAIN_SECONDS:
  REDPOLL_LOG_FORMAT:
  REDPOLL_REPLICAS:
  REDPOLL_RAY_ADDRESS:

x-server: &server
  ports:
    - "127.0.0.1:${REDPOLL_PORT:-8000}:${REDPOLL_PORT:-8000}"
  volumes:
    - data:/data
  read_only: true
  tmpfs:
    - /tmp
  cap_drop: [ALL]
  init: true
  restart: on-failure:5 # a bad setting fails every time, so the tries must end
  stop_grace_period: 40s # open requests get 30 s

services:
  gpu:
    <<: *server
    build: .
    environment:
      <<: *settings
      REDPOLL_BACKEND: ${REDPOLL_BACKEND:-cuda} # auto would serve on the CPU if CUDA did not start
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  cpu:
    <<: *server
    build:
      context: .
      args:
        DEVICE: cpu
        BASE: ubuntu:24.04
    environment: *settings
    profiles: [cpu]

volumes:
  data:
