"""The launcher as users get it: in an environment of its own, outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def _run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def install(kind, folder):
    # A copy, so that uncommitted work is tested too.
    source = folder / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if kind == "wheel":
        _run(sys.executable, "-m", "build", "--outdir", folder / "dist", source)
        (target,) = (folder / "dist").glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Source")):
            _run("git", *identity, *step, cwd=source)
        target = f"git+{source.as_uri()}"
    _run(sys.executable, "-m", "venv", folder / "env")
    _run(folder / "env/bin/pip", "install", target)
    shutil.rmtree(source)
    return str(folder / "env/bin/vllm-up")
