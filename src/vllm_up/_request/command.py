"""Writes the command back: the user's words as they were, then our overrides."""

from collections.abc import Mapping, Sequence

from vllm_up._request.grammar import scan
from vllm_up._request.invocation import SERVER_MODULE

Value = str | int | float | bool


def flag_words(overrides: Mapping[str, Value]) -> list[str]:
    return [flag if value is True else f"{flag}={value}" for flag, value in overrides.items()]


def write_command(
    program: Sequence[str], args: Sequence[str], overrides: Mapping[str, Value]
) -> list[str]:
    # Flags after a bare `--` would be taken for positional arguments.
    end = args.index("--") if "--" in args else len(args)
    return [*program, *args[:end], *flag_words(overrides), *args[end:]]


def place_model(
    program: Sequence[str], args: Sequence[str], *, serve_takes_model_flag: bool
) -> tuple[str, ...]:
    """Respell the model where this entry point would refuse the user's spelling."""
    positional = bool(args) and not args[0].startswith("-")
    if program[-1] == SERVER_MODULE:
        return ("--model", *args) if positional else tuple(args)
    named = [use for use in scan(args) if use.flag == "--model" and use.values]
    if serve_takes_model_flag or positional or len(named) != 1:
        return tuple(args)
    use = named[0]
    # In first place, a name that begins with a dash would be taken for a flag.
    if use.key or use.values[0].startswith("-"):
        return tuple(args)
    return (use.values[0], *args[: use.start], *args[use.end :])
