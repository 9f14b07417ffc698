"""Reads the flags that a wheel declares, and what each of them takes."""

import ast
from collections import defaultdict
from dataclasses import dataclass

from .subject import assignment
from .wheel import Wheel

CONFIG_FILES = r"config(?:/\w+)?\.py|engine/arg_utils\.py"
_SERVER_FILES = r"entrypoints/(?:\w+/)*cli_args\.py"
_PARSER_FILES = (
    rf"engine/arg_utils\.py|entrypoints/(?:openai/api_server|cli/serve)\.py|scripts\.py"
    rf"|{_SERVER_FILES}"
)


@dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    # The name of its converter, or the annotation of the field that it is made from.
    kind: str
    # Whether it may stand alone, and whether it may have a value.
    bare: bool
    valued: bool
    # Empty where it takes anything of its kind.
    choices: frozenset[str]


def read_flags(wheel: Wheel) -> dict[str, Flag]:
    """The server's flags, by every spelling."""
    fields, aliases = _read_fields(wheel)
    flags = []
    # From 0.10 the server's own flags are made from the fields of a class.
    for node in wheel.nodes(_SERVER_FILES):
        if isinstance(node, ast.ClassDef) and node.name.endswith("Args"):
            for line in node.body:
                if isinstance(line, ast.AnnAssign):
                    spelling = "--" + assignment(line)[0].replace("_", "-")
                    flags.append(_from_field((spelling,), line.annotation, aliases))
    for node in wheel.nodes(_PARSER_FILES):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".add_argument"):
            flags.append(_from_call(node, fields, aliases))
    return {spelling: flag for flag in flags for spelling in flag.spellings}


def _read_fields(wheel: Wheel) -> tuple[dict[str, dict[str, ast.expr]], dict[str, ast.expr]]:
    """The annotation of each field in each class that has it, and the aliases of types."""
    fields: dict[str, dict[str, ast.expr]] = defaultdict(dict)
    aliases = {}
    for path in wheel.paths(CONFIG_FILES):
        for node in wheel.tree(path).body:
            name, value = assignment(node)
            if value:
                aliases[name] = value
            if isinstance(node, ast.ClassDef):
                for line in node.body:
                    if isinstance(line, ast.AnnAssign):
                        fields[assignment(line)[0]][node.name.lower()] = line.annotation
    return fields, aliases


def _from_call(
    call: ast.Call, fields: dict[str, dict[str, ast.expr]], aliases: dict[str, ast.expr]
) -> Flag:
    spellings = tuple(str(arg.value) for arg in call.args if isinstance(arg, ast.Constant))
    # `**cache_kwargs["cache_dtype"]` stands for the field `cache_dtype` of `CacheConfig`.
    spread = (node for word in call.keywords if not word.arg for node in ast.walk(word.value))
    for node in spread:
        match node:
            case ast.Subscript(ast.Name(group), ast.Constant(str(name))) if fields[name]:
                owner = group.removesuffix("_kwargs").replace("_", "") + "config"
                annotation = fields[name].get(owner) or next(iter(fields[name].values()))
                return _from_field(spellings, annotation, aliases)
    words = {word.arg: word.value for word in call.keywords}
    action, nargs, kind = (
        ast.unparse(words[name]) if name in words else "" for name in ("action", "nargs", "type")
    )
    is_switch = action.endswith(("'store_true'", "BooleanOptionalAction"))
    bare = is_switch or (nargs == "'?'" and "const" in words)
    return Flag(spellings, kind, bare, not is_switch, _strings(words.get("choices"), aliases))


def _from_field(
    spellings: tuple[str, ...], annotation: ast.expr, aliases: dict[str, ast.expr]
) -> Flag:
    kind = ast.unparse(annotation)
    bare = kind in ("bool", "bool | None", "Optional[bool]", "SkipValidation[bool]")
    return Flag(spellings, kind, bare, not bare, _strings(annotation, aliases))


def _strings(node: ast.expr | None, aliases: dict[str, ast.expr]) -> frozenset[str]:
    parts = list(ast.walk(node)) if node else []
    named = [
        aliases[part.id] for part in parts if isinstance(part, ast.Name) and part.id in aliases
    ]
    parts += [part for alias in named for part in ast.walk(alias)]
    constants = (part.value for part in parts if isinstance(part, ast.Constant))
    return frozenset(value for value in constants if isinstance(value, str))
