"""A wheel, beside what the launcher makes of it."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import vllm_up
from vllm_up._engine.features import NEWEST_RELEASE, Release, Releases
from vllm_up._engine.release import Engine, describe_engine
from vllm_up._machine.readings import Machine
from vllm_up._request.options import Options
from vllm_up._request.request import read_request
from vllm_up._situation import Situation

from .wheel import Wheel

# One assumption: what has moved, or nothing where it holds.
Finding = str | None
Findings = Iterator[Finding]


@dataclass(frozen=True)
class Subject:
    wheel: Wheel

    @functools.cached_property
    def engine(self) -> Engine:
        return describe_engine(self.wheel.version, None, self.wheel.files.get)

    @property
    def release(self) -> Release:
        """The release whose assumptions it is held to."""
        return min(self.wheel.release or self.engine.release, NEWEST_RELEASE)

    def is_among(self, releases: Releases | str) -> bool:
        return self.release in (Releases(releases) if isinstance(releases, str) else releases)

    def situation(self, *args: str, allow: str = "") -> Situation:
        request = read_request(args, Options(allow=frozenset(allow.split())), {})
        return Situation(request, Machine(), self.engine)


def unless(holds: object, moved: str) -> Finding:
    return None if holds else moved


def show(release: Release) -> str:
    return ".".join(map(str, release))


@functools.cache
def launcher_nodes() -> list[tuple[str, ast.AST]]:
    """The launcher's own code, by file, for the assumptions that are in no table."""
    root = Path(vllm_up.__file__).parent
    return [
        (str(path.relative_to(root)), node)
        for path in sorted(root.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    ]


def evaluate(node: ast.AST | None) -> float | None:
    """A number such as `1 << 22` or `Field(default=0.9)`. The world size counts as 1."""
    match node:
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.BinOp(left, ast.Mult(), ast.Name("world_size")):
            return evaluate(left)
        case ast.BinOp(left, ast.Mult() | ast.LShift() as operator, right):
            first, second = evaluate(left), evaluate(right)
            if first is None or second is None:
                return None
            return first * (second if isinstance(operator, ast.Mult) else 2**second)
        case ast.Call(ast.Name("Field" | "field"), _, words):
            return evaluate(next((word.value for word in words if word.arg == "default"), None))
    return None


def assignment(node: ast.AST) -> tuple[str, ast.expr | None]:
    """The last part of the name that a statement assigns to, and the value."""
    match node:
        case ast.Assign([target], value):
            return ast.unparse(target).rpartition(".")[2], value
        case ast.AnnAssign(target, _, default):
            return ast.unparse(target).rpartition(".")[2], default
    return "", None
