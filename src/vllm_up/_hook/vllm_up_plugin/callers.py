"""Whether the program would catch the failure of the `LLM(...)` that it is calling.

Such a program may fall back to more GPUs or a smaller model, and keep its context that way. A wrong
yes leaves vLLM to fail as it would without the plugin.
"""

import ast
import dis
import linecache
import re
import sys
import traceback
from types import FrameType

# These pass a failure on, or only print it.
_NOT_THE_PROGRAM = {*sys.stdlib_module_names, "vllm", __name__.partition(".")[0]}
# What a failed start raises is one of these.
_FAILURES = ("BaseException", "Exception", "RuntimeError", "ValueError", "OutOfMemoryError")
# The bytecode of an `except` with a class, of a bare one, and of a bare one in Python 3.10.
_EXCEPT_STEPS = r"EXC_MATCH|PUSH_EXC_INFO POP_TOP|POP_TOP POP_TOP POP_TOP"
_ENDS_PROGRAM = r"raise\b|(?:sys\.exit|os\._exit|exit|quit)\("


def catch() -> bool:
    return any(
        _catches(frame, line)
        for frame, line in traceback.walk_stack(None)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_PROGRAM
    )


def _catches(frame: FrameType, line: int) -> bool:
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    try:
        nodes = list(ast.walk(ast.parse(source))) if source else []
    except SyntaxError:
        nodes = []
    if not nodes:
        # As with `python -c`. Any `except` in that code counts.
        steps = " ".join(each.opname for each in dis.get_instructions(frame.f_code))
        return re.search(_EXCEPT_STEPS, steps) is not None
    return any(
        node.body[0].lineno <= line <= (node.body[-1].end_lineno or line) and _handles(node)
        for node in nodes
        if isinstance(node, ast.Try | ast.With)
    )


def _handles(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        managers = [ast.unparse(item.context_expr) for item in node.items]
        return any("suppress(" in each and _names_failure(each) for each in managers)
    return any(
        (handler.type is None or _names_failure(ast.unparse(handler.type))) and _may_go_on(handler)
        for handler in node.handlers
    )


def _names_failure(code: str) -> bool:
    return any(name in _FAILURES for name in re.findall(r"\w+", code))


def _may_go_on(handler: ast.ExceptHandler) -> bool:
    has_way_out = any(
        isinstance(it, ast.Return | ast.Continue | ast.Break) for it in ast.walk(handler)
    )
    return has_way_out or not re.match(_ENDS_PROGRAM, ast.unparse(handler.body[-1]))
