# One model without a GPU: `docker compose -f compose.cpu.yaml up`.
services:
  vllm:
    extends: {file: docker/service.yaml, service: vllm}
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-vllm/vllm-openai-cpu:v0.35.0}
    command: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} ${MODEL_ARGS:-}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${HOST_PORT:-8000}:8000
    environment:
      # vLLM would otherwise take nearly all RAM for its cache.
      VLLMUP_MEMORY: ${VLLMUP_MEMORY:-6G}

volumes:
  cache:
