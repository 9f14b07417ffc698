# What the compose files share. They set the image, the model and the hardware.
services:
  vllm:
    # Built here, never pulled.
    pull_policy: build
    env_file:
      - path: ../.env
        required: false
    environment:
      HF_HOME: /cache/huggingface
      HF_TOKEN:
    volumes:
      - cache:/cache
    shm_size: 8g
    healthcheck:
      test: [CMD, vllm-up, status, --check, --allow-absent]
      interval: 5s
      timeout: 10s
      retries: 3
      # A download and every attempt. The first answer ends it.
      start_period: 60m
    # The launcher has retried already, and a rented GPU bills a crash loop.
    restart: on-failure:3
