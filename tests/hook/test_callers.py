"""Whether a program would catch the failure of its `LLM(...)`."""

import subprocess
import sys

import pytest

HEAD = """\
import contextlib, sys, threading
from vllm_up._hook.vllm_up_plugin.callers import catch
def start():
    print(catch())
"""
CAUGHT = [
    "try:\n    start()\nexcept RuntimeError:\n    pass",
    "try:\n    start()\nexcept:\n    pass",
    "def load():\n    start()\ntry:\n    load()\nexcept (KeyError, Exception):\n    pass",
    "for n in (1,):\n  try:\n    start()\n  except Exception:\n    if n: continue\n    raise",
    "with contextlib.suppress(ValueError):\n    start()",
]
PASSED_ON = [
    "start()",
    "try:\n    import nothing\nexcept Exception:\n    start()",
    "try:\n    start()\nexcept KeyboardInterrupt:\n    pass",
    "try:\n    start()\nexcept Exception:\n    print()\n    raise",
    "try:\n    start()\nexcept Exception:\n    print()\n    sys.exit(1)",
    "try:\n    start()\nfinally:\n    pass",
    "with contextlib.nullcontext():\n    start()",
    "threading.Thread(target=start).start()",
]


def says_caught(*arguments, cwd=None):
    return subprocess.check_output([sys.executable, *arguments], cwd=cwd, text=True) == "True\n"


@pytest.mark.parametrize("code", [*CAUGHT, *PASSED_ON])
def test_only_a_handler_that_may_go_on_from_the_call_counts(tmp_path, code):
    (tmp_path / "batch.py").write_text(HEAD + code)

    assert says_caught("-m", "batch", cwd=tmp_path) == (code in CAUGHT)


def test_without_the_source_any_handler_counts():
    assert says_caught("-c", HEAD + CAUGHT[0])
    assert says_caught("-c", HEAD + CAUGHT[1])
    assert not says_caught("-c", HEAD + "try:\n    start()\nfinally:\n    print(end='')")
