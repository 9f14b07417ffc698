# Two models on one GPU: `docker compose -f compose.two-models.yaml up`.
# They share the cache volume, so they start one after the other, and each keeps to its budget.
x-server: &server
  extends: {file: docker/service.yaml, service: vllm}
  build:
    context: .
    args:
      BASE_IMAGE: ${BASE_IMAGE:-vllm/vllm-openai:v0.35.0}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

services:
  first:
    <<: *server
    command: ${FIRST_MODEL:-Qwen/Qwen3-1.7B} --up-memory ${FIRST_MEMORY:-9G} ${FIRST_ARGS:-}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${FIRST_HOST_PORT:-8000}:8000
  second:
    <<: *server
    command: ${SECOND_MODEL:-Qwen/Qwen3-0.6B} --up-memory ${SECOND_MEMORY:-5G} ${SECOND_ARGS:-}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${SECOND_HOST_PORT:-8001}:8000

volumes:
  cache:
