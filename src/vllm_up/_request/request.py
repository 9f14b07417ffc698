"""The user's wishes, read from vLLM's flags, its config file and the environment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from vllm_up._request import grammar
from vllm_up._request.config_file import read_config
from vllm_up._request.grammar import Use
from vllm_up._request.levers import LEVER_OF
from vllm_up._request.options import Options
from vllm_up._request.secrets import find_secrets, secrets_in_flags

T = TypeVar("T")

DEFAULT_PORT = 8000
PARALLEL_SIZES = (
    grammar.TENSOR_PARALLEL,
    "--pipeline-parallel-size",
    "--data-parallel-size",
    "--prefill-context-parallel-size",
)


@dataclass(frozen=True)
class Request:
    """What the user asked for.

    Each reading is None where the user gave nothing, or a value that vLLM will refuse.
    """

    options: Options
    env: Mapping[str, str] = field(repr=False)
    # The config file's flags come first: the last use wins, as in vLLM.
    uses: tuple[Use, ...] = field(default=(), repr=False)
    model: str | None = None
    # The words that start the server, and vLLM's arguments as they were typed.
    program: tuple[str, ...] = ("vllm", "serve")
    args: tuple[str, ...] = field(default=(), repr=False)
    # False where `program` is the user's own, which calls `LLM(...)`.
    is_server: bool = True

    def has(self, flag: str) -> bool:
        return any(use.flag == flag for use in self.uses)

    def switch(self, flag: str) -> bool | None:
        return next((use.on for use in reversed(self.uses) if use.flag == flag), None)

    def text(self, flag: str) -> str | None:
        values = next((use.values for use in reversed(self.uses) if use.flag == flag), ())
        return values[0] if values else None

    def count(self, flag: str) -> int | None:
        count = self._parsed(flag, grammar.parse_count)
        return count if count is not None and 0 < count < 1 << 63 else None

    def number(self, flag: str) -> float | None:
        number = self._parsed(flag, float)
        return number if number is not None and 0 <= number < 1 << 63 else None

    @property
    def typed(self) -> dict[str, str | None]:
        """Every flag and its first value, whether the launcher knows the flag or not."""
        words = grammar.split_flags(self.args[: grammar.end_of_flags(self.args)])
        found = [(grammar.plain_flag(name), given) for _at, name, given in words]
        found += [
            (use.flag if use.on else f"--no-{use.flag[2:]}", [*use.values]) for use in self.uses
        ]
        return {flag: given[0] if given else None for flag, given in found if flag[:2] == "--"}

    def may_change(self, flag: str) -> bool:
        if (lever := LEVER_OF.get(flag)) is None:
            return True
        if self.is_omni and lever.name == "utilization":
            return False
        is_permitted = lever.name in self.options.allow or not lever.needs_permission
        return is_permitted and not self.keeps(lever.name)

    def keeps(self, lever: str) -> bool:
        return lever in self.options.keep

    @property
    def is_omni(self) -> bool:
        """Whether it is vLLM-Omni, which runs several engines, each with a fraction of its own."""
        return "--omni" in self.args

    @property
    def maps_held_weights(self) -> bool:
        """Whether `vllm preload` holds the weights already. They count inside the fraction."""
        return (self.text("--load-format") or "").lower() == "ipc_cache"

    @property
    def mentions_shm(self) -> bool:
        return any("/dev/shm" in text for text in (*self.program, *self.args, *self.env.values()))

    @property
    def secrets(self) -> frozenset[str]:
        return find_secrets(self.uses, self.env) | secrets_in_flags(self.args)

    @property
    def api_key(self) -> str | None:
        return self.text("--api-key") or self.env.get("VLLM_API_KEY")

    @property
    def utilization(self) -> float | None:
        fraction = self._parsed(grammar.UTILIZATION, float)
        return fraction if fraction is not None and 0 < fraction <= 1 else None

    @property
    def port(self) -> int | None:
        port = self._parsed("--port", int) if self.has("--port") else DEFAULT_PORT
        return port if port is not None and 0 < port < 1 << 16 else None

    @property
    def tensor_ranks(self) -> int:
        return self.count(grammar.TENSOR_PARALLEL) or 1

    @property
    def replicas(self) -> int:
        return self.count("--data-parallel-size") or 1

    @property
    def nodes(self) -> int:
        return self.count("--nnodes") or 1

    @property
    def workers(self) -> int:
        """How many ranks, and so GPUs, this line starts on this machine."""
        replicas_here = self.count("--data-parallel-size-local") or self.replicas
        if self.has("--data-parallel-rank"):
            replicas_here = 1
        return max(1, self.ranks_per_replica * replicas_here // self.nodes)

    @property
    def ranks_per_replica(self) -> int:
        stages = self.count("--pipeline-parallel-size") or 1
        context_ranks = self.count("--prefill-context-parallel-size") or 1
        return self.tensor_ranks * stages * context_ranks

    @property
    def split_by(self) -> list[str]:
        """The flags by which it has more than one rank."""
        return [flag for flag in PARALLEL_SIZES if (self.count(flag) or 1) > 1]

    @property
    def executor(self) -> str | None:
        return self.text("--distributed-executor-backend")

    @property
    def is_headless(self) -> bool:
        return bool(self.switch("--headless")) or self._parsed("--api-server-count", int) == 0

    @property
    def names_ray(self) -> bool:
        backends = (self.executor, self.text("--data-parallel-backend"))
        return "ray" in backends or "RAY_ADDRESS" in self.env

    @property
    def names_other_nodes(self) -> bool:
        local = self._parsed("--data-parallel-size-local", int)
        return (
            self.nodes > 1
            or self.is_headless
            or self.has("--data-parallel-rank")
            or (local is not None and local < self.replicas)
            or self.executor == "external_launcher"
        )

    @property
    def logs_progress(self) -> bool:
        level = self.text("--log-level") or self.env.get("VLLM_LOGGING_LEVEL", "INFO")
        return (
            level.upper() in ("INFO", "DEBUG")
            and self.env.get("VLLM_CONFIGURE_LOGGING") != "0"
            and not self.env.get("VLLM_LOGGING_CONFIG_PATH")
            and not self.has("--logging-config")
        )

    def _parsed(self, flag: str, parse: Callable[[str], T]) -> T | None:
        text = self.text(flag)
        try:
            return None if text is None else parse(text)
        except ValueError:
            return None


def read_request(args: Sequence[str], options: Options, env: Mapping[str, str]) -> Request:
    request = Request(options, env, (*read_config(args), *grammar.scan(args)))
    at, model = grammar.find_model(args), request.text("--model")
    # After a flag, a word is only likely to be the model.
    if at == 0 or (at and model is None):
        model = args[at]
    return replace(request, model=model, args=tuple(args))


@dataclass(frozen=True)
class Endpoint:
    """The address that the line has vLLM listen on."""

    host: str = ""
    port: int = 0
    uds: str | None = None
    # "http", "https", or "opaque" where all that we can see is that it accepts connections.
    protocol: str = "http"

    def __str__(self) -> str:
        if self.uds:
            return f"unix:{self.uds}"
        host = f"[{self.host}]" if ":" in self.host else self.host or "0.0.0.0"
        return f"{host}:{self.port}"


def read_endpoint(request: Request) -> Endpoint | None:
    """Where vLLM will serve. None if that is on no address that we can know."""
    if request.is_headless or not request.is_server:
        return None
    protocol = "https" if request.text("--ssl-certfile") else "http"
    if request.switch("--grpc") or request.text("--ssl-cert-reqs") == "2":
        protocol = "opaque"
    if uds := request.text("--uds"):
        return Endpoint(uds=str(Path(uds).absolute()), protocol=protocol)
    if request.port is None:
        return None
    return Endpoint(request.text("--host") or "", request.port, protocol=protocol)
