"""The YAML file that `--config` names. vLLM reads it again itself; it is never edited."""

import reprlib
from collections.abc import Sequence
from pathlib import Path

from vllm_up._errors import ConfigError
from vllm_up._request.grammar import Use, resolve
from vllm_up._units import MIB

MAX_CONFIG_BYTES = MIB


def read_config(args: Sequence[str]) -> list[Use]:
    """The flags that the config file sets. As in vLLM, only the two-word form counts."""
    if "--config" not in args:
        return []
    if args.count("--config") > 1:
        raise ConfigError("--config is given more than once, and vLLM takes only one file")
    if args[-1] == "--config":
        raise ConfigError("--config needs the name of a YAML file")
    uses = []
    for key, value in _load(args[args.index("--config") + 1]).items():
        found = resolve(f"--{key}")
        # vLLM drops `false` instead of passing the negated flag.
        if found and value is not False:
            items = value if isinstance(value, list) else [value]
            # Nested values are never spelled out: YAML aliases can make them astronomically long.
            values = tuple("" if isinstance(item, list | dict) else str(item) for item in items)
            uses.append(Use(found[0], values, on=not found[1]))
    return uses


def config_settings(args: Sequence[str]) -> dict[str, str]:
    """Every setting of a file that `read_config` has accepted, in a text of bounded length."""
    if "--config" not in args:
        return {}
    spell = reprlib.Repr()
    spell.maxlevel, spell.maxlist, spell.maxdict, spell.maxstring = 3, 32, 32, 1000
    settings = _load(args[args.index("--config") + 1])
    return {str(name): spell.repr(value) for name, value in settings.items()}


def _load(name: str) -> dict[object, object]:
    import yaml

    def refusal(problem: str) -> ConfigError:
        return ConfigError(f"config file {name!r} {problem}")

    if not name.endswith((".yaml", ".yml")):
        raise refusal("must end in .yaml or .yml for vLLM to read it")
    path = Path(name)
    try:
        if path.exists() and not path.is_file():
            raise refusal("is not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise refusal("is larger than the limit of 1 MiB")
        config = yaml.safe_load(data.decode())
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise refusal("is not UTF-8, so vLLM cannot read it; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a key.
        place = error.problem_mark
        where = f" at line {place.line + 1}, column {place.column + 1}" if place else ""
        raise refusal(f"is not valid YAML{where}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise refusal("is not valid YAML") from None
    if not isinstance(config, dict):
        raise refusal("must hold `flag: value` lines")
    return config
