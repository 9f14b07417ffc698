#!/bin/bash
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=1:00:00
# Serves a model in Apptainer, waits for it, runs a client, and stops. With `vllm-up` on PATH:
#   IMAGE=vllm.sif sbatch deploy/serve.sbatch python3 client.py
# The client finds the server in OPENAI_BASE_URL.
set -eu
: "${IMAGE:?name an image of vLLM, such as vllm.sif}"
model=${MODEL:-Qwen/Qwen3-0.6B}
# Jobs share a node.
port=${PORT:-$((20000 + ${SLURM_JOB_ID:-0} % 10000))}

# shellcheck disable=SC2086
vllm-up apptainer exec ${APPTAINER_ARGS---nv} "$IMAGE" \
    vllm serve "$model" --host 127.0.0.1 --port "$port" ${MODEL_ARGS:-} &
server=$!
trap 'kill "$server" 2>/dev/null || true; wait "$server" || true' EXIT

# The container shares /tmp and the host's processes, so its launcher is seen from here.
until vllm-up status --port "$port" --wait 10 >/dev/null; do
    kill -0 "$server" 2>/dev/null || exit 1
done
OPENAI_BASE_URL=http://127.0.0.1:$port/v1 "$@"
