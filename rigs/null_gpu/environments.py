"""The releases of vLLM that the tests run on emulated GPUs. As a program, it installs them."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rigs.installs import ROOT
from vllm_up._engine.features import NEWEST_RELEASE

# The release of Jetson's images.
JETSON = "0.19.0"
NEWEST = ".".join(map(str, NEWEST_RELEASE))
RELEASES = (JETSON, NEWEST)
IS_SUPPORTED = (sys.platform, platform.machine()) == ("linux", "x86_64")
UNSUPPORTED = "the emulated GPUs need Linux on x86-64"


def environment(release: str) -> Path:
    return ROOT / f".venv-vllm/cuda{release}"


def is_installed(release: str) -> bool:
    return (environment(release) / "emulator/built").exists()


def install(release: str) -> bool:
    """Installs or builds what is missing or out of date, and says whether that worked."""
    command = [ROOT / "scripts/install-vllm", "emulated", environment(release), release]
    return subprocess.run(command, stdin=subprocess.DEVNULL).returncode == 0


def main() -> None:
    if not IS_SUPPORTED:
        print(f"Not installing vLLM's CUDA wheels: {UNSUPPORTED}.", file=sys.stderr)
        return
    # pip uses one core.
    with ThreadPoolExecutor() as pool:
        if not all(pool.map(install, RELEASES)):
            sys.exit("vLLM could not be installed for the emulated GPUs")


if __name__ == "__main__":
    main()
