"""Turns the messages in a source file into text, with a sample for each value in them."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_LOG_CALL = re.compile(r"(debug|info|warning|error|exception|critical|fatal)(?:_once)?")
_PERCENT = re.compile(r"%[-+ #0]*\d*(?:\.\d+)?([a-zA-Z%])")
_BRACES = re.compile(r"\{\w*(?:![rs])?(?::([^{}]*))?\}")
# Stands for a value until the text is whole. Its number is an index into the file's values.
_HOLE = re.compile("\0(\\d+)\0")
_SAMPLE = re.compile(r"\b10\d\d(?:\.25)?")
_MAX_FORMS = 8
_LEAST_CHARS = 12

# What a value is likely to be, by its expression. Any other is a whole number.
_WORDS = (
    (r"kv_cache_dtype|cache_dtype", ("fp8",)),
    (r"dtype$", ("torch.bfloat16", "torch.float16")),
    (
        r"device_name|device_type|device_str|dispatch_key|device_config\.device$",
        ("cuda", "rocm", "cpu", "GPU"),
    ),
    (r"device_?$", ("cuda:0",)),
    (r"version", ("0.1.2",)),
    (r"init_method", ("tcp://127.0.0.1:1",)),
    (r"shm_path$", ("/dev/shm",)),
    (r"(?<!len)_key$|name$|method$|backend$|desc$", ("name",)),
)

# The values that may be assigned to each name.
_Scope = dict[str, list[str]]


@dataclass(frozen=True)
class Message:
    # `debug`, `info`, `warning`, `error`, `raise`, or `text` where its use is not known.
    level: str
    text: str
    place: str
    # Each number that was put into the text, with the expression that it stands for.
    numbers: tuple[tuple[float, str], ...] = ()

    def with_values(self, value: str) -> str:
        """The text with this in place of each sample number."""
        return _SAMPLE.sub(value, self.text)


def messages_in(path: str, tree: ast.Module) -> Iterator[Message]:
    renderer = _Renderer(path)
    found = list(renderer.block(tree.body, {}))
    # A text that is kept in a variable and then logged or raised has that level, and no other.
    used = "\n".join(form for level, form, _line in found if level != "text")
    for level, form, line in found:
        if len(form) >= _LEAST_CHARS and (level != "text" or (" " in form and form not in used)):
            yield from renderer.fill(level, form, line)


class _Renderer:
    def __init__(self, path: str) -> None:
        self._path = path
        self._values: list[tuple[ast.expr, str]] = []

    def block(self, statements: Sequence[ast.AST], scope: _Scope) -> Iterator[tuple[str, str, int]]:
        """Each message's level, its text with holes for the values, and its line."""
        for node in statements:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                for default in filter(_is_text, node.args.defaults):
                    yield from (("text", form, node.lineno) for form in self._forms(default, {}))
                yield from self.block(node.body, dict(scope))
            elif isinstance(node, ast.ClassDef):
                yield from self.block(node.body, dict(scope))
            elif hasattr(node, "body") or isinstance(node, ast.Match):
                if isinstance(node, ast.For) and isinstance(node.iter, ast.Call):
                    yield from ((*found, node.lineno) for found in self._call(node.iter, scope))
                for part in ("body", "handlers", "orelse", "finalbody", "cases"):
                    yield from self.block(getattr(node, part, ()), scope)
            elif isinstance(node, ast.stmt):
                yield from ((*found, node.lineno) for found in self._statement(node, scope))

    def _statement(self, node: ast.stmt, scope: _Scope) -> Iterator[tuple[str, str]]:
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
            name = ast.unparse(node.exc.func).rpartition(".")[2]
            values = [*node.exc.args, *(word.value for word in node.exc.keywords)]
            forms = self._forms(values[0] if values else ast.Constant(""), scope)
            yield from (("raise", f"{name}: {form}") for form in forms)
        elif isinstance(node, ast.Assert) and node.msg:
            yield from (("raise", f"AssertionError: {f}") for f in self._forms(node.msg, scope))
        elif isinstance(node, ast.Expr | ast.Return | ast.Assign | ast.AnnAssign | ast.AugAssign):
            value: ast.expr | None = node.value
            if isinstance(value, ast.Call):
                yield from self._call(value, scope)
            elif isinstance(value, ast.List):
                for item in filter(_is_text, value.elts):
                    yield from (("text", form) for form in self._forms(item, scope))
            # A string that stands alone is a docstring.
            if value and not isinstance(node, ast.Expr):
                forms = self._forms(value, scope) if _is_text(value) else []
                _assign(node, forms, scope)
                yield from (("text", form) for form in forms)

    def _call(self, call: ast.Call, scope: _Scope) -> Iterator[tuple[str, str]]:
        name = call.func.attr if isinstance(call.func, ast.Attribute) else ""
        if (found := _LOG_CALL.fullmatch(name)) and call.args:
            level = found[1] if found[1] in ("debug", "info", "warning") else "error"
            for form in self._forms(call.args[0], scope):
                values = call.args[1:]
                yield from ((level, text) for text in self._format(_PERCENT, form, values, scope))
        # The title of a progress bar.
        for word in call.keywords:
            if (word.arg or "").endswith("desc"):
                yield from (("info", f"{form}:   0%") for form in self._forms(word.value, scope))
        if not found:
            for value in filter(_is_text, call.args):
                yield from (("text", form) for form in self._forms(value, scope))

    def _forms(self, node: ast.expr, scope: _Scope, spec: str = "") -> list[str]:
        """The texts that an expression may come to."""
        match node:
            case ast.Constant(str(text)):
                return [text.replace("\0", "")]
            case ast.Name(name) if scope.get(name):
                return scope[name]
            case ast.JoinedStr(parts):
                return _joined([self._forms(part, scope) for part in parts])
            case ast.FormattedValue(value, _, layout):
                return self._forms(value, scope, ast.unparse(layout)[2:-1] if layout else "")
            case ast.IfExp(_, first, second) if _is_text(node):
                return [*self._forms(first, scope), *self._forms(second, scope)][:_MAX_FORMS]
            case ast.BinOp(left, ast.Add(), right) if _is_text(node) or _named(left, scope):
                return _joined([self._forms(left, scope), self._forms(right, scope)])
            case ast.BinOp(left, ast.Mod(), right) if _is_text(left):
                values = right.elts if isinstance(right, ast.Tuple) else [right]
                return self._format(_PERCENT, self._forms(left, scope)[0], values, scope)
            case ast.Call(ast.Attribute(left, "format"), values, words) if _is_text(left):
                values = [*values, *(word.value for word in words)]
                return self._format(_BRACES, self._forms(left, scope)[0], values, scope)
        self._values.append((node, spec))
        return [f"\0{len(self._values) - 1}\0"]

    def _format(
        self, field: re.Pattern[str], form: str, values: Sequence[ast.expr], scope: _Scope
    ) -> list[str]:
        if not values:
            return [form]
        pieces, rest = field.split(form), iter(values)
        parts = [[pieces[0]]]
        for spec, text in zip(pieces[1::2], pieces[2::2], strict=True):
            value = ast.Constant("%") if spec == "%" else next(rest, ast.Name("unknown"))
            parts += [self._forms(value, scope, spec or ""), [text]]
        return _joined(parts)

    def fill(self, level: str, form: str, line: int) -> Iterator[Message]:
        pieces = _HOLE.split(form)
        values = [self._values[int(index)] for index in pieces[1::2]]
        sources = [ast.unparse(node) for node, _spec in values]
        samples = [
            _samples(order, source, spec)
            for order, (source, (_node, spec)) in enumerate(zip(sources, values, strict=True))
        ]
        for turn in range(max(map(len, samples), default=1)):
            pieces[1::2] = chosen = [options[turn % len(options)] for options in samples]
            numbers = tuple(
                (float(sample.replace(",", "")), source)
                for sample, source in zip(chosen, sources, strict=True)
                if re.fullmatch(r"[\d,]+(?:\.\d+)?", sample)
            )
            yield Message(level, "".join(pieces), f"{self._path}:{line}", numbers)


def _samples(order: int, source: str, spec: str) -> Sequence[str]:
    """The numbers of a message all differ, so that a figure can be traced to its expression."""
    number = 1001 + order
    if re.search(r"util(?:ization)?\)?$", source) and "*" not in source:
        return (f"0.{number}",)
    if spec.endswith("f") and not spec.endswith(".0f"):
        return (f"{number}.25",)
    if "," in spec:
        return (f"{number:,}",)
    for pattern, words in _WORDS:
        if spec != "d" and re.search(pattern, source, re.IGNORECASE):
            return words
    return (str(number),)


def _is_text(node: ast.expr) -> bool:
    match node:
        case ast.Constant(str()) | ast.JoinedStr():
            return True
        case ast.IfExp(_, first, second) | ast.BinOp(first, ast.Add() | ast.Mod(), second):
            return _is_text(first) or _is_text(second)
        case ast.Call(ast.Attribute(template, "format")):
            return _is_text(template)
    return False


def _named(node: ast.expr, scope: _Scope) -> bool:
    return isinstance(node, ast.Name) and node.id in scope


def _assign(node: ast.stmt, forms: list[str], scope: _Scope) -> None:
    """Any assignment may lie on a branch that is not taken, so earlier values stay possible."""
    match node:
        case ast.AugAssign(ast.Name(name)) if forms and name in scope:
            scope[name] = [*_joined([scope[name], forms]), *scope[name]][:_MAX_FORMS]
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if forms:
            scope[name] = [*forms, *scope.get(name, ())][:_MAX_FORMS]
        case ast.Assign([ast.Name(name)]):
            scope.pop(name, None)


def _joined(parts: list[list[str]]) -> list[str]:
    return list(map("".join, itertools.islice(itertools.product(*parts), _MAX_FORMS)))
