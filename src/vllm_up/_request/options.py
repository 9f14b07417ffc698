"""Our own `--up-` options and their `VLLMUP_` variables."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from vllm_up._errors import UsageError
from vllm_up._request.grammar import UTILIZATION, parse_count
from vllm_up._request.levers import KEEPABLE, PERMISSIONS

DEFAULT_ATTEMPTS = 6
# Eight GPUs on NVLink can take a minute or more to connect.
DEFAULT_STALL_TIMEOUT_S = 180
DEFAULT_HANG_TIMEOUT_S = 300
MAX_ATTEMPTS = 100
MAX_RESTARTS = 1000
MAX_REQUESTS = 100_000
# Only for `docker run`.
PRINT = "--up-print"
DISABLE = "VLLMUP_DISABLE"
_PREFIXES = ("--up-", "--up_")


def _checked(parse: Callable[[str], Any], is_valid: Callable[[Any], bool]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        if not is_valid(value := parse(text)):
            raise ValueError
        return value

    return checked


def _names(text: str) -> frozenset[str]:
    names = frozenset(name.strip() for name in text.lower().replace("_", "-").split(",")) - {""}
    if not names:
        raise ValueError
    return names


def _seconds(text: str) -> float:
    if text.lower() == "off":
        return math.inf
    if not 0 < (seconds := float(text.lower().removesuffix("s"))) < math.inf:
        raise ValueError
    return seconds


def _size(text: str) -> int:
    if text == "0":
        return 0
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([kmgt])(?:i?b|i)?", text.lower())
    if not match:
        raise ValueError
    return int(float(match[1]) * (1 << 10 * ("kmgt".index(match[2]) + 1)))


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "", "0", "false", "no", "off"):
        raise ValueError
    return text.lower() in ("1", "true", "yes", "on")


@dataclass(frozen=True)
class Option:
    field: str
    flag: str
    metavar: str
    parse: Callable[[str], Any]
    expects: str
    help: str
    # What its value is a list of.
    names: tuple[str, ...] = ()

    @property
    def variable(self) -> str:
        return "VLLMUP_" + self.flag.removeprefix("--up-").replace("-", "_").upper()


def _option(
    usage: str, parse: Callable[[str], Any], expects: str, help: str, default: Any = None
) -> Any:
    """A field of `Options` that the command line sets. `expects` says what a value must be."""
    flag, _, metavar = usage.partition(" ")
    return field(default=default, metadata={"row": (flag, metavar, parse, expects, help)})


def _list_option(flag: str, names: tuple[str, ...], help: str) -> Any:
    """A field of `Options` that holds any of these names."""
    listed, parse = ", ".join(names), _checked(_names, frozenset(names).issuperset)
    row = (flag, "LEVER,...", parse, f"a comma-separated list of {listed}", f"{help}: {listed}.")
    return field(default=frozenset(), metadata={"row": (*row, names)})


@dataclass(frozen=True)
class Options:
    """The launcher's options. One that was not given is None, unless it has a default here."""

    keep: frozenset[str] = _list_option("--up-keep", KEEPABLE, "Never change these")
    min_context: int | None = _option(
        "--up-min-context N",
        _checked(parse_count, lambda count: count > 0),
        "a number of tokens, such as 8192 or 32k",
        "Stop rather than go below N tokens of context. Default 4096, or what was asked if less.",
    )
    allow: frozenset[str] = _list_option(
        "--up-allow", PERMISSIONS, "Permit what changes answers or placement"
    )
    memory_bytes: int | None = _option(
        "--up-memory SIZE",
        _checked(_size, bool),
        "a size with a unit, such as 20G",
        "All that this server may hold on each GPU, CUDA context and graphs included.",
    )
    requests: int | None = _option(
        "--up-requests N",
        _checked(int, lambda count: 1 <= count <= MAX_REQUESTS),
        f"a whole number from 1 to {MAX_REQUESTS}",
        "Take only the cache that N requests of the full context need.",
    )
    reserve_bytes: int | None = _option(
        "--up-reserve SIZE",
        _size,
        "a size with a unit, such as 4G or 512MiB",
        "Memory to leave for others. Default: 10% of RAM on unified memory, else none.",
    )
    floor_bytes: int | None = _option(
        "--up-memory-floor SIZE|off",
        lambda text: 0 if text.lower() == "off" else _size(text),
        "a size with a unit, such as 2G, or off",
        "Unified memory: end a start rather than have less available. Default 2.5% of RAM.",
    )
    attempts: int = _option(
        "--up-attempts N",
        _checked(int, lambda count: 1 <= count <= MAX_ATTEMPTS),
        f"a whole number from 1 to {MAX_ATTEMPTS}",
        f"Start vLLM at most N times. Default {DEFAULT_ATTEMPTS}.",
        default=DEFAULT_ATTEMPTS,
    )
    stall_timeout_s: float | None = _option(
        "--up-stall-timeout SECONDS|off",
        _seconds,
        "a number of seconds above 0, or off",
        f"How long the ranks may take to connect. Default {DEFAULT_STALL_TIMEOUT_S}.",
    )
    hang_timeout_s: float | None = _option(
        "--up-hang-timeout SECONDS|off",
        _seconds,
        "a number of seconds above 0, or off",
        "End a server whose engine makes no progress for this long while work waits. "
        f"Default {DEFAULT_HANG_TIMEOUT_S}.",
    )
    restarts: int = _option(
        "--up-restarts N",
        _checked(int, lambda count: 0 <= count <= MAX_RESTARTS),
        f"a whole number from 0 to {MAX_RESTARTS}",
        "Restart a server that died or hung, at most N times an hour. Default 0.",
        default=0,
    )
    fast: str = _option(
        "--up-fast auto|on|off",
        _checked(str.lower, lambda name: name in ("auto", "on", "off")),
        "auto, on or off",
        "Fork from one import, and fetch weights meanwhile. Default auto: where that is safe.",
        default="auto",
    )
    cache_dir: str | None = _option(
        "--up-cache-dir DIR|off",
        _checked(lambda text: "off" if text.lower() == "off" else text, bool),
        "a folder, or off",
        "Where compiled code is kept. Default: on the models' volume, else in vLLM's cache.",
    )
    state_dir: str | None = _option(
        "--up-state-dir DIR",
        _checked(str, bool),
        "a folder",
        "Where plans are remembered. Default: vllm-up in the Hugging Face cache.",
    )
    fresh: bool | None = _option("--up-fresh", _switch, "1 or 0", "Ignore what is remembered.")
    observe: bool | None = _option(
        "--up-observe",
        _switch,
        "1 or 0",
        "Run the line untouched, and report what the launcher would have done.",
    )
    status_port: int | None = _option(
        "--up-status-port PORT",
        _checked(int, lambda port: 0 < port < 1 << 16),
        "a port from 1 to 65535",
        "Serve /livez, /readyz, /status and /metrics from the first second.",
    )
    log_format: str | None = _option(
        "--up-log-format text|json",
        _checked(str.lower, lambda name: name in ("text", "json")),
        "text or json",
        "The format of the launcher's own events, on stderr. Default text.",
    )


OPTIONS = tuple(Option(each.name, *each.metadata["row"]) for each in fields(Options))
_SWITCHES = (PRINT, *(option.flag for option in OPTIONS if not option.metavar))


GivenOptions = tuple[tuple[str, str | None], ...]


def split_options(
    args: Sequence[str], *, leading_only: bool = False
) -> tuple[GivenOptions, tuple[str, ...]]:
    """Take our options out of `args`, unchecked, and return them with the other words."""
    given: list[tuple[str, str | None]] = []
    rest: list[str] = []
    index = 0
    while index < len(args):
        word = args[index]
        index += 1
        if not word.startswith(_PREFIXES) or (leading_only and rest):
            rest.append(word)
            continue
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if equals:
            given.append((flag, value))
        elif flag in _SWITCHES:
            given.append((flag, "1"))
        elif index < len(args) and not args[index].startswith("--"):
            given.append((flag, args[index]))
            index += 1
        else:
            given.append((flag, None))
    return tuple(given), tuple(rest)


def read_options(given: GivenOptions, env: Mapping[str, str]) -> Options:
    """Check our options. A flag beats its variable; lists given as flags add up."""
    known = {option.flag: option for option in OPTIONS}
    values: dict[str, Any] = {}
    for flag, text in given:
        if flag not in known:
            import difflib

            close = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            raise UsageError(f"unknown option {flag!r}; {hint}")
        option = known[flag]
        if text is None:
            raise UsageError(f"{flag} needs a value: {option.expects}")
        value = _parse(option, flag, text)
        if isinstance(value, frozenset):
            value |= values.get(option.field, frozenset())
        values[option.field] = value
    for option in OPTIONS:
        # Compose and Helm templates leave a variable empty to mean "not set".
        text = env.get(option.variable, "").strip()
        # Kubernetes sets NAME_PORT to a URI for each Service, and one may be named vllmup-status.
        injected = option.flag == "--up-status-port" and "://" in text
        if option.field not in values and text and not injected:
            values[option.field] = _parse(option, option.variable, env[option.variable])
    if values.get("memory_bytes") and "utilization" in values.get("keep", ()):
        raise UsageError(f"--up-memory sets {UTILIZATION}, which --up-keep utilization forbids")
    return Options(**values)


def as_variables(given: GivenOptions, env: Mapping[str, str]) -> dict[str, str]:
    """Our options, checked, for another launcher. A folder here means nothing in a container."""
    read_options(given, env)
    variables = {}
    for option in OPTIONS:
        texts = [text or "" for flag, text in given if flag == option.flag]
        if texts:
            variables[option.variable] = ",".join(texts) if option.names else texts[-1]
        elif env.get(option.variable) and not _is_folder(option, env[option.variable]):
            variables[option.variable] = env[option.variable]
    return {**variables, DISABLE: "1"} if is_disabled(env) else variables


def _is_folder(option: Option, text: str) -> bool:
    return option.metavar.startswith("DIR") and text.strip().lower() != "off"


def is_disabled(env: Mapping[str, str]) -> bool:
    text = env.get(DISABLE, "").strip()
    try:
        return _switch(text)
    except ValueError:
        raise UsageError(f"{DISABLE} must be 1 or 0, not {text.lower()!r}") from None


def _parse(option: Option, source: str, text: str) -> Any:
    try:
        return option.parse(text.strip())
    except ValueError:
        raise UsageError(f"{source} must be {option.expects}, not {text!r}") from None
