"""A Python traceback: where its exception was raised, and which of a chain is the root."""

import re
from dataclasses import dataclass, replace

# Of a deep recursion, the innermost frames tell enough.
MAX_PLACES = 128
_MAX_CHAIN = 8
_LIBRARY_START = (
    r"(?:site|dist)-packages/|/python3[\d.]*t?/|/(?=vllm(?:_[a-z]+)?/|transformers_modules/)"
)
# pydantic gives its reason, "Value error, ...", on the line after the exception's name.
_ERROR = (
    r"(?:\b(?:[A-Z]\w{0,60}(?:Error|Exception|Timeout)|gaierror|NVMLError_\w{1,40}):"
    r"|^\w{0,60}(?:Exception|Error|error):|(?<=: )error:|Value error,|Assertion failed,"
    r"|what\(\): *|CUDA error \(\S{1,400}\):|Fatal Python error:) \S.*"
    r"|(?:^|(?<=\| ))(?:Assertion|NotImplemented|Memory)Error$|Segfault encountered"
)
# These come before their frames, and the innermost of those first.
CRASH = r"Fatal Python error:|Segfault"
# What the other processes say when one has died. The last is a signal's doing in safetensors.
_ECHO = (
    r"BrokenPipe|EOFError|CancelledError|Connection (?:reset|closed|refused)|cancelled|NCCL error"
    r"|ZMQError(?!: (?:No such|Cannot assign))|ActorDied|RayActorError|remote process exited"
    r"|Executor failed|Failed to recv|could not determine the shape of object type"
)
# Their connections are to other servers, so such an error there is its own.
_CLIENTS = r"(?m)^(?:httpx|httpcore|urllib3|requests|huggingface_hub|modelscope)\w*/|kv_connector/"
_HELPERS = r"resource_tracker\.py:main\Z|usage_lib\.py:_report_usage_worker"
# These say only that something else has failed.
_WRAPPER = (
    r"Error raised in subprocess|models\.registry\W\]|validation errors? for|failed to be inspected"
    r"|Worker failed with error|RayTaskError|Call to \w+ method failed"
)
# A failed lookup is often caught, to raise an error that says what it means.
_LOOKUP = r"(?:Key|Index|Attribute)Error"


@dataclass(frozen=True)
class Place:
    """A frame. In a library its path begins with the package: `vllm/v1/engine/core.py`."""

    path: str
    function: str

    def __str__(self) -> str:
        return f"{self.path}:{self.function}"


def read_place(before: str, line: str, caller: Place | None) -> Place:
    """The frame on `line`. `before` is squeezed text that ends with its path."""
    function = "".join(re.findall(r"\.py\W{0,3}(?:, line |:)\d+,? in ?([\w<>.]+)", line)[:1])
    *outside, path = re.split(_LIBRARY_START, before)
    # Or the library's name stood in an earlier line.
    if not outside or re.search(r"[,:()\[\]]", path):
        path = re.split(r"file(?![_a-z]*\.py)|file(?=\w+\.py)(?<![/_]file)", before)[-1]
    # A program's own top level looks like an import, and is none.
    is_main = caller is None or "runpy" in caller.path or path.startswith("vllm/entrypoints/")
    if function.startswith("<module") and is_main and not path.endswith("__init__.py"):
        function = "<main>"
    return Place(path, function)


def read_error(text: str) -> str | None:
    """The exception in a line, from its name on."""
    found = re.search(_ERROR, text)
    return found[0] if found else None


@dataclass(frozen=True)
class Raised:
    """The root of a chain of exceptions."""

    line: str
    # Its frames, outermost first. Those of the rest of the chain are the callers.
    places: tuple[Place, ...] = ()
    callers: tuple[Place, ...] = ()
    # The line of each exception in the chain, as they were printed.
    chain: tuple[str, ...] = ()
    # The further lines of its message.
    more: tuple[str, ...] = ()

    @property
    def is_echo(self) -> bool:
        return re.search(_ECHO, self.line) is not None and not re.search(_CLIENTS, self.trace)

    @property
    def is_of_tool(self) -> bool:
        """A scheduler's or a compiler's `error:`. That of argparse is vLLM's own."""
        return (
            re.match(r"error: (?!unrecognized|argument|ambiguous|the following)", self.line)
            is not None
        )

    @property
    def is_in_vllm(self) -> bool:
        return re.search(r"(?m)(?:^|/)vllm\w*/", self.trace) is not None

    @property
    def is_of_helper(self) -> bool:
        """vLLM goes on without its usage statistics, and without Python's resource tracker."""
        return re.search(_HELPERS, self.trace) is not None

    @property
    def is_wrapper(self) -> bool:
        return re.search(_WRAPPER, self.line) is not None

    @property
    def place(self) -> Place | None:
        return (self.places or self.callers or (None,))[-1]

    @property
    def trace(self) -> str:
        return "\n".join(map(str, (*self.callers, *self.places)))

    @property
    def telling_lines(self) -> tuple[str, ...]:
        """The root, and what it came to in the end."""
        others = [line for line in self.chain if not re.search(_WRAPPER, line)]
        return tuple(dict.fromkeys([self.line, *others[-1:]]))

    def followed_by(self, later: "Raised") -> "Raised":
        """The root of both, where the one led to the other."""
        explains = re.match(_LOOKUP, self.line) and not re.match(_LOOKUP, later.line)
        is_later = not later.is_wrapper and (self.is_wrapper or explains)
        root, other = (later, self) if is_later else (self, later)
        callers = (*other.callers, *other.places, *root.callers)[-MAX_PLACES:]
        chain = tuple(dict.fromkeys((*self.chain, *later.chain)))[:_MAX_CHAIN]
        return replace(root, callers=callers, chain=chain)
