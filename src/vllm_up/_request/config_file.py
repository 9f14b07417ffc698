"""The YAML file that `--config` names. vLLM reads it again itself; it is never edited."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_up._errors import ConfigError
from vllm_up._files import read_head
from vllm_up._request.grammar import Use, scan
from vllm_up._units import MIB

if TYPE_CHECKING:
    import yaml

MAX_CONFIG_BYTES = MIB
_SLIPS = {"\t": "indent with spaces, not tabs", "`": "take out the backticks"}
# PyYAML converts scalars with Python's own functions, and lets their errors through.
_CONVERSION_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def read_config(args: Sequence[str]) -> list[Use]:
    """The flags that the config file sets. As in vLLM, only the two-word form counts."""
    if "--config" not in args:
        return []
    if args.count("--config") > 1:
        raise ConfigError("--config is given more than once, and vLLM takes only one file")
    if args[-1] == "--config":
        raise ConfigError("--config needs the name of a YAML file")
    name = args[args.index("--config") + 1]
    uses = []
    for words in _load(name):
        if (use := next(scan(words), None)) and use.start == 0:
            if not all(map(_is_argument, words)):
                raise _refusal(name, f"has a character in {use.flag} that no argument can hold")
            # vLLM refuses a key that begins with a dash, and may quote it as it does.
            values = words[1:] if use.flag == "--api-key" else use.values
            uses.append(replace(use, values=values, end=0))
    return uses


def config_settings(args: Sequence[str]) -> dict[str, str]:
    """Every setting of a file that `read_config` has accepted."""
    if "--config" not in args:
        return {}
    return {flag[2:]: repr(values) for flag, *values in _load(args[args.index("--config") + 1])}


def _load(name: str) -> list[tuple[str, ...]]:
    """The words that vLLM makes of each setting."""
    import yaml

    text = _read_text(name)
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise _refusal(name, "must hold `flag: value` lines")
        if _expanded_size(root, {}) > 2 * MAX_CONFIG_BYTES:
            raise _refusal(name, "is larger than the limit of 1 MiB once its aliases are expanded")
        return list(_as_words(loader.construct_document(root)))
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a key.
        raise _refusal(name, f"is not valid YAML{_where(text, error.problem_mark)}") from None
    except (yaml.YAMLError, RecursionError, *_CONVERSION_ERRORS):
        raise _refusal(name, "is not valid YAML") from None


def _read_text(name: str) -> str:
    if not name.endswith((".yaml", ".yml")):
        raise _refusal(name, "must end in .yaml or .yml for vLLM to read it")
    try:
        data = read_head(Path(name), MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise _refusal(name, "is larger than the limit of 1 MiB")
        # UTF-16 without a BOM is also valid UTF-8.
        if b"\0" not in data:
            return data.decode()
    except OSError as error:
        raise _refusal(name, f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        pass
    raise _refusal(name, "is not UTF-8, so vLLM cannot read it; save it as UTF-8")


def _where(text: str, place: "yaml.Mark | None") -> str:
    if place is None:
        return ""
    where = f" at line {place.line + 1}, column {place.column + 1}"
    slip = _SLIPS.get(text[place.index : place.index + 1])
    # A no-break space is part of a word to YAML, so the error comes on a later line.
    if not slip and "\xa0" in text:
        line = text.partition("\xa0")[0].count("\n") + 1
        slip = f"line {line} has a no-break space, so retype it"
    return f"{where}; {slip}" if slip else where


def _expanded_size(node: "yaml.Node", sizes: "dict[yaml.Node, int]") -> int:
    """The size of a document with its aliases written out.

    A few lines of aliases can stand for more than fits in memory, or for themselves.
    """
    if node not in sizes:
        if isinstance(node.value, str):
            sizes[node] = 1 + len(node.value)
        else:
            pairs = (item if isinstance(item, tuple) else (item,) for item in node.value)
            sizes[node] = 1 + sum(_expanded_size(part, sizes) for pair in pairs for part in pair)
    return sizes[node]


def _as_words(settings: dict[object, object]) -> Iterator[tuple[str, ...]]:
    for key, value in settings.items():
        if value is True:
            yield (f"--{key}",)
        elif isinstance(value, dict):
            yield f"--{key}", json.dumps(value, default=str, skipkeys=True)
        # vLLM drops `false` instead of passing the negated flag.
        elif value is not False and value != []:
            yield f"--{key}", *map(str, value if isinstance(value, list) else [value])


def _is_argument(word: str) -> bool:
    """Whether a word can be an argument. YAML's escapes can spell what none may hold."""
    try:
        return b"\0" not in word.encode()
    except UnicodeEncodeError:
        return False


def _refusal(name: str, problem: str) -> ConfigError:
    return ConfigError(f"config file {name!r} {problem}")
