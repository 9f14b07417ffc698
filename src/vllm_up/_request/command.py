"""Writes the command back: the user's words as they were, then our overrides."""

from collections.abc import Mapping, Sequence

Value = str | int | float | bool


def flag_words(overrides: Mapping[str, Value]) -> list[str]:
    return [flag if value is True else f"{flag}={value}" for flag, value in overrides.items()]


def write_command(
    program: Sequence[str], args: Sequence[str], overrides: Mapping[str, Value]
) -> list[str]:
    # Flags after a bare `--` would be taken for positional arguments.
    end = args.index("--") if "--" in args else len(args)
    return [*program, *args[:end], *flag_words(overrides), *args[end:]]
