"""Checks that the launcher tells a release by its files, as it must for a vendor's build."""

import ast
import operator
from collections.abc import Callable, Iterator

from vllm_up._engine.release import Release, describe_engine
from vllm_up._policy import nccl

from .subject import Findings, Subject, launcher_nodes, show, unless

_VENDOR_VERSION = "0.1.dev1"


def check_dating(subject: Subject) -> Findings:
    """A date is right if the launcher acts on it as it would on the true number."""
    wheel, true = subject.wheel, subject.release
    if wheel.release:
        dated = subject.engine.release
        yield unless(dated == wheel.release, f"under its own number it is dated {show(dated)}")
    vendor = describe_engine(_VENDOR_VERSION, None, wheel.files.get)
    taken = f"as {_VENDOR_VERSION} it is dated {show(vendor.release)}"
    yield unless(vendor.release <= true, f"{taken}, which is too late")
    for (compare, bound), path in dict(_boundaries()).items():
        agrees = compare(vendor.release, bound) == compare(true, bound)
        yield unless(agrees, f"{taken}, on the other side of {show(bound)} in {path}")
    same_flags = vendor.optional_flags == subject.engine.optional_flags
    yield unless(same_flags, f"{taken}, and gets other flags")


def _boundaries() -> Iterator[tuple[tuple[Callable[[Release, Release], bool], Release], str]]:
    """Each release that the launcher's code compares the engine's with, and where."""
    for since, _nccl in nccl._USUAL_NCCL:
        yield (operator.ge, since), "_policy/nccl.py"
    for path, node in launcher_nodes():
        if not isinstance(node, ast.Compare):
            continue
        sides = [node.left, *node.comparators]
        for left, sign, right in zip(sides, node.ops, sides[1:], strict=False):
            for one, other, above in (
                (left, right, ast.Gt | ast.LtE),
                (right, left, ast.Lt | ast.GtE),
            ):
                if ast.unparse(one).endswith("release") and (bound := _release(other)):
                    yield (operator.gt if isinstance(sign, above) else operator.ge, bound), path


def _release(node: ast.expr) -> Release:
    parts = node.elts if isinstance(node, ast.Tuple) else []
    values = (part.value for part in parts if isinstance(part, ast.Constant))
    return tuple(value for value in values if isinstance(value, int))
