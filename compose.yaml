# One model on NVIDIA GPUs: `docker compose up`. Copy .env.example to .env to change it.
services:
  vllm:
    extends: {file: docker/service.yaml, service: vllm}
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-vllm/vllm-openai:v0.35.0}
    command: ${MODEL:-Qwen/Qwen3-0.6B} ${MODEL_ARGS:-}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${HOST_PORT:-8000}:8000
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  cache:
