# One model on a Jetson: `docker compose -f compose.jetson.yaml up`.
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
    runtime: nvidia

volumes:
  cache:
