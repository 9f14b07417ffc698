"""Generated command lines and config files, against what their readers promise."""

import json

import pytest
import yaml
from hypothesis import assume, example, given
from hypothesis import strategies as st

from rigs.fuzzing import quick
from vllm_up._errors import ConfigError, LauncherError
from vllm_up._request import grammar
from vllm_up._request.config_file import config_settings
from vllm_up._request.grammar import write_command
from vllm_up._request.invocation import SERVER_MODULE, names_server, place_model, read_invocation
from vllm_up._request.options import OPTIONS, Options, read_options, split_options
from vllm_up._request.request import read_request

# An argument can hold any bytes but zero, and Python gives those that are not UTF-8 as surrogates.
ANY_WORD = st.binary(max_size=8).map(
    lambda data: data.replace(b"\0", b"").decode(errors="surrogateescape")
)
VALUES = ANY_WORD | st.sampled_from(
    [
        "0",
        "2",
        "-1",
        "0.5",
        "32k",
        "1e400k",
        "nan",
        "\u0663",
        "\u00b2",
        "9" * 5000,
        "auto",
        "{}",
        "",
    ]
)
FLAGS = st.sampled_from(
    [*grammar._LONG, *grammar._SHORT, "--", "-", "-O3", "-cc.a", "--gpu_mem", "--model.a", "--mo"]
)


def uses_of(flags):
    return st.one_of(
        st.tuples(flags), st.tuples(flags, VALUES), st.tuples(flags, VALUES).map("=".join).map(one)
    )


def one(word):
    return (word,)


def is_theirs(words):
    return not any(word.startswith(("--up-", "--up_")) or word == "--config" for word in words)


THEIRS = st.lists((uses_of(FLAGS) | VALUES.map(one)).filter(is_theirs), max_size=6)
OURS = st.sampled_from(
    [("--up-fresh",), ("--up-attempts", "2"), ("--up_keep=graphs",), ("--up-memory", "2 GiB")]
)
PROGRAMS = st.sampled_from(
    [
        (),
        ("serve",),
        ("vllm", "serve"),
        ("/a/vllm", "serve"),
        ("python3", "-u", "-m", SERVER_MODULE),
    ]
)


def joined(groups):
    return tuple(word for group in groups for word in group)


@quick
@given(PROGRAMS, THEIRS, st.lists(st.tuples(st.integers(0, 6), OURS), max_size=3))
def test_words_that_are_not_ours_reach_vllm_byte_for_byte(program, theirs, ours):
    mixed = list(theirs)
    for at, option in ours:
        mixed.insert(at, option)

    invocation = read_invocation([*program, "org/model", *joined(mixed)])
    options, args = split_options(invocation.args)
    command = write_command(["vllm", "serve"], args, {grammar.UTILIZATION: 0.123})

    assert len(options) == len(ours)
    assert read_request(command[2:], read_options(options, {}), {}).utilization == 0.123
    command.remove("--gpu-memory-utilization=0.123")
    assert command == ["vllm", "serve", "org/model", *joined(theirs)]


@quick
@given(THEIRS.map(joined), st.sampled_from(["serve", SERVER_MODULE]), st.booleans())
@example(("--model=-q",), "serve", False)
@example(("--model.a", "2"), "serve", False)
def test_respelling_the_model_changes_no_reading(args, entry, takes_flag):
    before = read_request(args, Options(), {})
    assume(not (args and not args[0].startswith("-") and before.has("--model")))

    placed = place_model([entry], args, serve_takes_model_flag=takes_flag)

    after = read_request(placed, Options(), {})
    assert (after.model, after.port, after.workers) == (before.model, before.port, before.workers)


NODE_FLAGS = (
    "--nnodes",
    "--headless",
    "--data-parallel-rank",
    "--data-parallel-size-local",
    "--distributed-executor-backend",
)


@quick
@given(
    st.lists(uses_of(FLAGS | st.sampled_from([o.flag for o in OPTIONS])) | PROGRAMS, max_size=5),
    st.dictionaries(st.sampled_from([option.variable for option in OPTIONS]), VALUES, max_size=2),
)
def test_any_line_is_read_or_refused_in_one_line(groups, env):
    words = joined(groups)
    invocation = read_invocation(words)
    assert invocation or not names_server(words)
    options, args = split_options(invocation.args if invocation else words)

    try:
        request = read_request(args, read_options(options, env), env)
    except LauncherError as error:
        assert len(str(error).splitlines()) == 1  # noqa: PT017
        return

    assert request.workers >= 1
    has_node_flag = any(map(request.has, NODE_FLAGS))
    assert has_node_flag or not request.names_other_nodes
    assert request.port is None or 0 < request.port < 65536
    assert request.utilization is None or 0 < request.utilization <= 1


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "c.yaml"


TAGS = ["bool", "int", "float", "timestamp", "binary", "set", "omap", "pairs", "merge", "unknown"]
SCALARS = st.sampled_from(
    ["", "1", "x", "~", "no", ".inf", "=", "[]", "[{a: b}]", "{a}", "*a", "&a [*a]", "2001-02-30"]
) | st.sampled_from(["0x" + "f" * 5000, "1" + ":1" * 200 + ".5", '"\\U7fffffff"', "'hunter2"])
NODES = st.tuples(st.sampled_from(["", "&a ", *(f"!!{tag} " for tag in TAGS)]), SCALARS).map(
    "".join
)
NAMES = st.sampled_from(["port", "api_key", "max-model-len", "model", "<<", "\tport"]) | NODES


@quick
@given(st.lists(st.tuples(NAMES, NODES).map(": ".join), max_size=3).map("\n".join))
@example("port: !!bool hunter2")
@example("port: !!timestamp x")
@example("!!merge []: 1")
@example("port: 0x" + "f" * 5000)
def test_any_config_is_read_or_refused_in_one_line_that_quotes_none_of_it(config, text):
    config.write_text(text)
    args = ["--config", str(config)]

    try:
        request = read_request(args, Options(), {})
    except ConfigError as error:
        assert "\n" not in str(error)  # noqa: PT017
        assert "hunter2" not in str(error)  # noqa: PT017
        return

    assert request.port is None or 0 < request.port < 65536
    assert len(config_settings(args)) <= text.count("\n") + 2


SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "port": st.integers(0, 70000),
        "max_model_len": st.integers(-1, 1 << 20) | st.sampled_from(["32k", "auto"]),
        "gpu-mem": st.floats(0.01, 2),
        "enforce_eager": st.just(True),
        "enable-chunked-prefill": st.sampled_from([True, "False"]),
        "api-key": st.lists(st.text("ab\xe9 :#", min_size=1), max_size=2),
        "compilation-config.mode": st.integers(0, 3),
        "hf_overrides": st.dictionaries(st.text("ab"), st.integers() | st.none(), max_size=2),
        "seed": st.integers(0),
    },
)


def as_words(name, value):
    """How vLLM puts a setting on its command line."""
    if isinstance(value, list):
        return (f"--{name}", *value) if value else ()
    text = json.dumps(value) if isinstance(value, dict) else str(value)
    return (f"--{name}",) if value is True else (f"--{name}", text)


@quick
@given(SETTINGS, st.booleans(), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]))
def test_a_config_reads_as_the_same_flags_on_the_line_do(config, values, flow, newline, bom):
    text = yaml.safe_dump(values, default_flow_style=flow, sort_keys=False, line_break=newline)
    config.write_bytes((bom + text).encode())

    def reading(*args):
        uses = read_request(args, Options(), {}).uses
        return [(use.flag, use.key, use.on, use.values) for use in uses]

    line = joined(as_words(*setting) for setting in values.items())
    assert reading("--config", str(config)) == reading(*line)
