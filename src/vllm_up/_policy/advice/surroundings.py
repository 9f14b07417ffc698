"""Advice for the machine around vLLM: its driver, its limits and its network."""

import re

from vllm_up._policy.advice.ways import gpu_tool, is_jetson
from vllm_up._policy.failed import FailedAttempt
from vllm_up._situation import Detail

_SURROUNDINGS = {
    Detail.UVA: "under WSL2, vLLM needs VLLM_WSL2_ENABLE_PIN_MEMORY=1, which it has from 0.24",
    Detail.CCL: "set CCL_ZE_IPC_EXCHANGE=sockets\nor give the container /dev/dri/by-path too",
    Detail.NO_VLLM: "`vllm` is not on PATH there: give its full path, or use an image that has it",
    Detail.TIMEOUT: "if the model is only slow to load, set VLLM_ENGINE_READY_TIMEOUT_S=3600",
    Detail.NO_USER: "set USER to any name: this user id has no entry in /etc/passwd",
    Detail.UUID: "put indices in CUDA_VISIBLE_DEVICES, such as 0, in place of UUIDs",
    Detail.FORK: "set VLLM_WORKER_MULTIPROC_METHOD=spawn",
    Detail.NO_MAIN: 'put the code that calls vLLM under `if __name__ == "__main__":`',
    Detail.VOCABULARY: "gpt-oss downloads its vocabulary at the start: give it the network, or put "
    "whole copies of the files in a folder and set TIKTOKEN_ENCODINGS_BASE",
    Detail.READ_ONLY: "let this user write the path that the error names\n"
    "or move the caches: set HOME, HF_HOME and VLLM_CACHE_ROOT to a writable folder",
    Detail.LIMITS: "raise the limits on open files and processes: `ulimit -n -u`, or Docker's "
    "`--ulimit nofile=65536` and `--pids-limit`",
    Detail.THREADS: "allow more threads: `ulimit -u`, Docker's `--pids-limit`, or systemd's "
    "TasksMax\nor make fewer: set OMP_NUM_THREADS=1 and RAYON_NUM_THREADS=4",
    Detail.NETWORK: "name the interface that the ranks share in GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME, and its address in VLLM_HOST_IP\n"
    "on one machine those are `lo` and 127.0.0.1; on several, see that every node has started",
}
_ON_JETSON = (
    "give the container `--runtime=nvidia`, and put its user in the `video` group: "
    "`--group-add video`\nor use the vLLM image that was built for this Jetson and its JetPack; "
    "the driver comes with JetPack, and `cat /etc/nv_tegra_release` shows which this is"
)
_DRIVER = {
    Detail.NO_GPU: "give the container the GPU: `--gpus all`, on AMD `--device /dev/kfd --device "
    "/dev/dri`, on a Jetson `--runtime=nvidia --group-add video`; and check CUDA_VISIBLE_DEVICES"
    "\nor, under Slurm or Kubernetes, ask for one: `--gres=gpu:1`, or `nvidia.com/gpu: 1`"
    "\nor, on a machine that has none, install vLLM's build for the CPU",
    Detail.OLD_DRIVER: "update the host's driver and reboot, or use a vLLM built for the CUDA "
    "version that the driver has",
    Detail.BUILD: "use a vLLM and a torch built for this GPU and its CUDA or ROCm version",
    Detail.EXCLUSIVE: "another process may have the GPU to itself: see its compute mode by "
    "`nvidia-smi -q -d COMPUTE`\nif that is exclusive, stop the other process, or have "
    "`sudo nvidia-smi -c DEFAULT` run",
}


def mend_the_surroundings(failed: FailedAttempt) -> str:
    ways = [way for detail, way in _SURROUNDINGS.items() if failed.shows(detail)]
    return "\n".join(ways)


def check_the_driver(failed: FailedAttempt) -> str:
    if is_jetson(failed):
        return _ON_JETSON
    known = [way for detail, way in _DRIVER.items() if failed.shows(detail)]
    if runtime := re.search(r"libcudart\.so\.(\d+)", failed.failure.exception or ""):
        known.insert(0, f"this vLLM is for CUDA {runtime[1]}: install a torch for that CUDA too")
    ways = [*known, f"see that `{gpu_tool(failed)}` works where vLLM runs, in the container too"]
    if failed.shows(Detail.RAY):
        ways.append(
            "see in `ray status` that Ray has the GPUs, or pass --distributed-executor-backend=mp"
        )
    if not known:
        ways.append("update the host's driver (under WSL2, Windows' own), or use another image")
    return "\n".join(ways)
