"""The `vllm` that `run` puts on a program's PATH, so that its `vllm serve` leads to a launcher."""

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from vllm_up._engine.locate import has_shim
from vllm_up._helper import own_command

# It is a script for sh and for Python, since `python3 $(which vllm)` is a common line. The second
# line is how the launcher knows it for its own, and sh leaves at the third. Another Python than
# vLLM's own, or one with options or a profiler, gets vLLM's script as it is.
_SHIM = """\
#!/bin/sh
# from vllm_up.__main__
"true" ""#; {check} && exec {launcher_line} vllm "$@"; exec {script} "$@"
import sys
script, script_folder, python_folder, launcher = {facts!a}
if sys.path[0] == __file__.rpartition("/")[0]:
    sys.path[0] = script_folder
import os, runpy
is_plain = getattr(sys, "orig_argv", [])[1:] == sys.argv
if is_plain and os.path.dirname(sys.executable) == python_folder:
    os.execv(launcher[0], [*launcher, "vllm", *sys.argv[1:]])
if sys.argv[1:2] == ["serve"]:
    why = "it is started by another Python, or one with options"
    print("vllm-up: warning: vLLM runs without the launcher, because", why, file=sys.stderr)
runpy.run_path(script, run_name="__main__")
"""


def make_shim(env: Mapping[str, str], python: str | None) -> str | None:
    """Its new folder, unless none is needed or can be made. `python` is vLLM's."""
    script = shutil.which("vllm", path=os.pathsep.join(os.get_exec_path(env)))
    line = shlex.join(own_command())
    # Without a vLLM on PATH, a shim would make the program believe in one.
    if not script or has_shim(env) or not f"{line} {Path(script).absolute()}".isprintable():
        return None
    path, python_folder = Path(script).absolute(), python and str(Path(python).parent)
    facts = (str(path), str(path.resolve().parent), python_folder, own_command())
    interpreter, program = map(shlex.quote, own_command())
    check = f"[ -x {interpreter} ] && [ -r {program} ]"
    with contextlib.suppress(OSError):
        folder = tempfile.mkdtemp(prefix="vllm-up-")
        try:
            shim = Path(folder, "vllm")
            words = {"check": check, "launcher_line": line, "script": shlex.quote(str(path))}
            shim.write_text(_SHIM.format(**words, facts=facts), encoding="utf-8")
            # A script may run it as another user, who gets vLLM itself if ours is out of reach.
            shim.chmod(0o755)
            shim.parent.chmod(0o755)
        except OSError:
            shutil.rmtree(folder)
            raise
        return folder
    return None
