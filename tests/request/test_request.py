import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigs.situations import request
from vllm_up._errors import ConfigError, UsageError
from vllm_up._request.grammar import write_command
from vllm_up._request.options import Options, read_options, split_options
from vllm_up._request.request import read_request
from vllm_up._request.secrets import mask, secrets_in_words


@pytest.mark.parametrize(
    ("line", "fraction"),
    [
        ("--gpu-memory-utilization 0.5", 0.5),
        ("--gpu_memory_utilization=0.5", 0.5),
        ("--gpu-mem .5", 0.5),
        ("--device-memory-utilization 0.5", 0.5),
        ("--gpu-memory-utilization 0.9 --gpu_mem=0.5", 0.5),
        ("--gpu-memory-utilization nan", None),
        ("--gpu-memory-utilization 90", None),
        ("-- --gpu-memory-utilization 0.5", None),
    ],
)
def test_the_fraction_is_read_under_every_spelling(line, fraction):
    assert request(line).utilization == fraction


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("32k", 32000),
        ("32K", 32768),
        ("25.6k", 25600),
        ("1M", 1 << 20),
        ("1.5K", None),
        ("-1", None),
    ],
)
def test_sizes_mean_what_they_mean_to_vllm(text, count):
    assert request(f"--max-model-len {text}").count("--max-model-len") == count


@pytest.mark.parametrize(
    ("line", "workers", "several_nodes"),
    [
        ("", 1, False),
        ("-tp 2 -pp=2", 4, False),
        ("--tensor_parallel 2 -dp 2", 4, False),
        ("-dp 4 -dpl 2", 2, True),
        ("-tp 8 -pp 2 --nnodes 2", 8, True),
        ("-dp 4 --data-parallel-rank 1", 1, True),
        ("--headless", 1, True),
    ],
)
def test_ranks_on_this_machine(line, workers, several_nodes):
    assert (request(line).workers, request(line).names_other_nodes) == (workers, several_nodes)


def test_the_last_of_a_switch_and_its_negation_wins():
    assert request("--enforce-eager --no-enforce_eager").switch("--enforce-eager") is False
    assert request("--no-enforce-eager --enforce").switch("--enforce-eager") is True


def test_a_longer_flag_is_not_taken_for_one_that_it_starts_with():
    assert request("M --model-impl x --config-format hf --host-x y").uses == ()


def test_the_command_line_beats_the_config_wherever_it_stands(tmp_path):
    config = tmp_path / "c.yml"
    config.write_text("port: 1\nmax_model_len: 8k\nenforce-eager: false\nheadless: true\n")

    read = request(f"--port 2 --config {config}")

    assert (read.port, read.count("--max-model-len")) == (2, 8000)
    assert (read.switch("--enforce-eager"), read.switch("--headless")) == (None, True)
    assert request(f"--config={config}").port == 8000


def doubling(value):
    lines = (f"a{n + 1}: &a{n + 1} {value.format(n)}" for n in range(60))
    return "\n".join(["a0: &a0 {b: 1}", *lines]).encode()


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("c.yaml", None, "No such file"),
        ("c.json", b"{}", "must end in .yaml"),
        ("c.yaml", b"port: 1\napi-key: 'hunter2\n", "not valid YAML at line 3"),
        ("c.yaml", b"a: 2001-13-45", "not valid YAML"),
        ("c.yaml", b"[" * 1000, "not valid YAML"),
        ("c.yaml", b"", "must hold"),
        ("c.yaml", "port: 1".encode("utf-16"), "save it as UTF-8"),
        ("c.yaml", b"#" * (1 << 20) + b"\n", "larger than the limit"),
        ("c.yaml", "port: 1".encode("utf-16-le"), "save it as UTF-8"),
        ("c.yaml", b'host: "hunter2\\0"', "character in --host"),
        ("c.yaml", b"a: &a [*a]", "not valid YAML"),
        ("c.yaml", doubling("[*a{0}, *a{0}]"), "once its aliases are expanded"),
        ("c.yaml", doubling("{{<<: [*a{0}, *a{0}]}}"), "once its aliases are expanded"),
        ("c.yaml", b"a:\n\tb: hunter2", "line 2, column 1; indent with spaces"),
        ("c.yaml", b"```yaml\nport: 1\n```", "take out the backticks"),
        ("c.yaml", "a: 1\nb:\xa0hunter2\nc: 3".encode(), "line 2 has a no-break space"),
    ],
    ids=range(16),
)
def test_a_bad_config_is_one_error_that_quotes_none_of_it(tmp_path, name, content, named):
    if content is not None:
        (tmp_path / name).write_bytes(content)

    with pytest.raises(ConfigError, match=named) as refusal:
        request(f"--config {tmp_path / name}")

    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("size", ["20G", "20GiB", "20gib", " 20 GB ", "20Gi", "20480m"])
def test_our_sizes_are_binary_however_they_are_spelled(size):
    assert read_options((("--up-reserve", size),), {}).reserve_bytes == 20 << 30


def test_a_flag_beats_its_variable_and_other_variables_are_tolerated():
    env = {
        "VLLMUP_ATTEMPTS": "x",
        "VLLMUP_KEEP": " Graphs, shm",
        "VLLMUP_RESERVE": "",
        "VLLMUP_PORT": "1",
    }

    options = request("--up_attempts=2", env).options

    assert options == Options(attempts=2, keep=frozenset({"graphs", "shm"}))


def test_permissions_add_up_and_a_timeout_may_be_off():
    given = (("--up-allow", "FP8_KV, float16"), ("--up-allow", "more-gpus"))

    options = read_options(given, {"VLLMUP_STALL_TIMEOUT": "off"})

    assert options.allow == {"fp8-kv", "float16", "more-gpus"}
    assert options.stall_timeout_s == float("inf")


@pytest.mark.parametrize(
    "word",
    ["--up-allow=context", "--up-allow=", *(f"--up-stall-timeout={t}" for t in ("0", "nan", "1m"))],
)
def test_a_wrong_permission_or_timeout_is_refused(word):
    with pytest.raises(UsageError, match=word.partition("=")[0]):
        read_options(split_options([word])[0], {})


FLAGS = "-tp --port --gpu-mem --max-model-len --api-key -- - -O -O3 -cc.a --up-keep --up-reserve"
WORDS = st.lists(
    st.sampled_from([*FLAGS.split(), "inf", "9" * 5000, "1e400k", "-1", "2"]) | st.text(),
    max_size=8,
)


@given(WORDS)
def test_any_words_are_read_without_a_crash_and_written_back_unchanged(words):
    ours, args = split_options(words)
    try:
        options = read_options(ours, {})
    except UsageError as error:
        assert "\n" not in str(error)  # noqa: PT017
        return
    read = read_request(args, options, {})
    assert read.workers >= 1
    assert read.port is None or 0 < read.port < 65536

    command = write_command(["vllm"], args, {"--gpu-memory-utilization": 0.123})

    assert read_request(command[1:], options, {}).utilization == 0.123
    command.remove("--gpu-memory-utilization=0.123")
    assert command == ["vllm", *args]


@pytest.mark.parametrize(
    ("line", "text", "masked"),
    [
        ("--api-k=abc", "key abc, not abcd", "key ***, not abcd"),
        ("--api-key 1", "1 of 1.5 or 21", "*** of 1.5 or 21"),
        ("--hf-token back\\slash-key", "'back\\\\slash-key'", "'***'"),
        ("", "{'api_key': ['zzz']}", "{'api_key': ['***']}"),
        ("", "unrecognized: --api-key zzz --x", "unrecognized: --api-key *** --x"),
        ("", "https://h/m?X-Signature=zzz&a=1", "https://h/m?X-Signature=***&a=1"),
        ("", "hf_" + "a" * 30, "***"),
        (
            "",
            '{"s3_secret_access_key": "a b,c", "n": 1}',
            '{"s3_secret_access_key": "***", "n": 1}',
        ),
        ("", r'"{\"password\": \"zzz\"}"', r'"{\"password\": \"***\"}"'),
        ("", r'{"token": "z\"z", "eos_token": "a"}', '{"token": "***", "eos_token": "a"}'),
        ("", "AccountName=a;AccountKey=z/z==", "AccountName=a;AccountKey=***"),
        ("", "https://h/m?sv=1&sig=z%2Fz&se=2", "https://h/m?sv=1&sig=***&se=2"),
        (
            "",
            "https://h/m?X-Amz-Credential=z&token=z",
            "https://h/m?X-Amz-Credential=***&token=***",
        ),
        ("", '{"Authorization": "Basic zzz"}', '{"Authorization": "Basic ***"}'),
        ("", "OTEL=authorization=Api-Key zzz", "OTEL=authorization=***"),
        ("", "--config.aws_access_key_id=zzz", "--config.aws_access_key_id=***"),
        ("--extra-config.s3_secret_access_key zzz", "quoted zzz", "quoted ***"),
        ("--max-prompt-adapter-token 8", "8 tokens; KeyError: 'a'", "8 tokens; KeyError: 'a'"),
        ("", '{"secret_key"  :  "zzz"}', '{"secret_key"  :  "***"}'),
        ("", '{"api_keys":["a", "b"],"n":1}', '{"api_keys":["***"],"n":1}'),
        ("", '{"Authorization":["Basic zzz"]}', '{"Authorization":["Basic ***"]}'),
        ("", '{"credentials":"z","pwd":9}', '{"credentials":"***","pwd":***}'),
        ("", "REDIS_PASS=zzz MY_TOKEN=zzz TOKEN=zzz", "REDIS_PASS=*** MY_TOKEN=*** TOKEN=***"),
        ("", "https://h/api_key=zzz a/password=zzz", "https://h/api_key=*** a/password=***"),
        ("", "AUDIO_TOKEN=zzz HF_TOKEN=true-zzz", "AUDIO_TOKEN=*** HF_TOKEN=***"),
        ("", "splunk-token=zzz eos_token=a", "splunk-token=*** eos_token=a"),
        ("", "curl -sf -u me:zzz localhost", "curl -sf -u *** localhost"),
        ("", "https_proxy=me:zzz@h:1 no_proxy=h:1", "https_proxy=me:*** no_proxy=h:1"),
        ("", '{"redis_auth":"z","use_auth":true}', '{"redis_auth":"***","use_auth":true}'),
        ("", "token=zzz a.basicauth.users=me:z", "token=*** a.basicauth.users=***"),
        ("", "x-api-key:/zzz", "x-api-key:***"),
        ("", "password:/a/b secret:ro-zzz", "password:*** secret:***"),
        ("", "h/password: zzz /run/hf_token:zzz", "h/password: *** /run/hf_token:***"),
        ("", "password={z}-z {'pwd':z}}z}", "password=*** {'pwd':***}"),
        ("", "API_KEY=/a:/b /a:/b?sig=zzz", "API_KEY=*** /a:/b?sig=***"),
        ("", f"/a/hf_{'a' * 30}:/b", "/a/***:/b"),
        ("", "see https://h/a@b, max_tokens=5", "see https://h/a@b, max_tokens=5"),
    ],
)
def test_secrets_are_masked_and_other_text_is_not(line, text, masked):
    assert mask(text, request(line).secrets) == masked


@pytest.mark.parametrize(
    "text",
    [
        "/etc/passwd:/etc/passwd:ro",
        "./hf_token:/run/hf_token:ro",
        "--bind=/home/me/secret:/secret,../api_key:/key",
        "open /etc/passwd: no such file",
        '{"classifier_from_token":["no","yes"],"num_experts_per_token":4}',
        '{"add_special_token":false,"allow_credentials":true}',
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=1 PWD=/srv",
        "docker://image:v1@sha256:0123",
        "-v huggingface:/root/.cache/huggingface",
    ],
)
def test_what_only_sounds_like_a_secret_is_left(text):
    assert mask(text, request("--secret huggingface").secrets) == text


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        ("HF_TOKEN_READ", True),
        ("API_KEY_1", True),
        ("TOKEN2", True),
        ("GITHUB_PAT", True),
        ("DB_PASSWORD_PROD", True),
        ("HF_TOKEN_PATH", False),
        ("VLLM_API_KEY_FILE", False),
        ("TOKENIZERS_PARALLELISM", False),
        ("KEY_CACHE_DTYPE", False),
    ],
)
def test_a_variable_is_a_secret_also_with_a_suffix(name, is_secret):
    assert bool(secrets_in_words(["docker", "run", "-e", f"{name}=some-value"])) == is_secret
