"""What a shell script's text shows of the server that it starts."""

import pytest

from vllm_up._request.wrappers import starts_server, why_shim_is_passed, why_shim_would_break


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        ("pip install x && vllm serve M", "shim"),
        ("export PATH=$PATH:/x; exec vllm \\\n serve M", "shim"),
        ('V=$(command -v vllm); "$V" serve M', "shim"),
        (". venv/bin/activate; vllm serve M", "passed"),
        ('"$VENV/bin/vllm" serve M', "passed"),
        ("python3 -m vllm.entrypoints.openai.api_server", "passed"),
        ("# vllm serve M\necho vllm serve; pkill -f 'vllm serve'", None),
        ("vllm-up /opt/bin/vllm serve M; vllm bench serve; my-vllm serve", None),
    ],
)
def test_shell_text_is_read_for_a_server(text, seen):
    assert (starts_server(text), bool(why_shim_is_passed(text))) == (bool(seen), seen == "passed")


@pytest.mark.parametrize(
    ("text", "would_break"),
    [
        ("srun -N 2 vllm serve M", True),
        ("env A=1 mpirun -n 2 `which vllm` serve M", True),
        ('V="${V:-$(command -v vllm)}"\nssh node "$V serve M"', True),
        ('PY="$(dirname "$(which vllm)")/python"', True),
        ("V=$(type -p vllm); PY=${V%/*}/python", True),
        ('tmux new -d "$(which vllm) serve M"', True),
        ('cd "$(dirname "$0")"; A=1 exec /usr/bin/python3 $(which vllm) serve M', False),
        ('export V=$(which vllm)\nif [ -x "$V" ]; then echo "$V"; nohup "${V}" serve M; fi', False),
        ("command -v vllm >/dev/null || exit 1; srun hostname; vllm serve M", False),
        ("srun vllm-up vllm serve M # srun vllm serve M", False),
    ],
)
def test_shell_text_is_read_for_a_use_that_a_temporary_shim_would_break(text, would_break):
    assert bool(why_shim_would_break(text)) == would_break
