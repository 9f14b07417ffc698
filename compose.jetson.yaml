# One model on a Jetson: `docker compose -f compose.jetson.yaml up`.
# The default image is for CUDA 13, and so for JetPack 7. JetPack 6 has CUDA 12.6: set BASE_IMAGE to
# an image that was built for it, such as the one for Orin on your model's card.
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
