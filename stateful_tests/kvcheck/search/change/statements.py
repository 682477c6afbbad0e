"""The statements of a file that differ from an older version of it."""

import ast
import io
import tokenize
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

MODULE = "<module>"

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Statement(NamedTuple):
    line: int
    function: str  # With its classes, such as "Scheduler.schedule".
    runs_at: range  # It has run once any of these lines has.


def changed_statements(old: bytes, new: bytes, name: str) -> list[Statement]:
    """Raises SyntaxError. Where lines were only removed, the statement beside the gap stands in."""
    compile(new, name, "exec", dont_inherit=True)  # Some errors show only after parsing.
    spans = list(_spans(ast.parse(new, name).body, ()))
    before, after = _code_lines(old), _code_lines(new)
    numbers, touched = [*after, max(after, default=0) + 1], set[int]()
    matcher = SequenceMatcher(None, list(before.values()), list(after.values()))
    for kind, first_old, _, first, stop in matcher.get_opcodes():
        if kind != "delete":
            touched.update(numbers[first:stop] if kind != "equal" else ())
            continue
        # What was the end of its block has the line above it as its neighbour.
        removed, following = list(before.values())[first_old], after.get(numbers[first], "")
        ended_block = first > 0 and (not following or _indent(following) < _indent(removed))
        touched.add(numbers[first - ended_block])
    ends = list(accumulate((last for last, _ in spans), max))
    found = (bisect_left(ends, line) for line in sorted(touched))
    return list(dict.fromkeys(spans[index][1] for index in found if index < len(spans)))


def is_same_code(old: bytes, new: bytes) -> bool:
    return list(_code_lines(old).values()) == list(_code_lines(new).values())


def changed_lines(old: bytes, new: bytes) -> list[int]:
    """Of a file in another language."""
    matcher = SequenceMatcher(None, old.splitlines(), new.splitlines())
    edits = [(first, stop) for kind, _, _, first, stop in matcher.get_opcodes() if kind != "equal"]
    return [line + 1 for first, stop in edits for line in range(first, max(stop, first + 1))]


def _spans(body: list[ast.stmt], scope: tuple[str, ...]) -> Iterator[tuple[int, Statement]]:
    """Each statement with the last of its own lines, which leave out the blocks inside it."""
    for node in body:
        blocks = list(blocks_of(node))
        last = max(node.lineno, _start(blocks[0][0]) - 1) if blocks else node.end_lineno or 0
        inner_scope = (*scope, node.name) if isinstance(node, _Function | ast.ClassDef) else scope
        inner = [span for block in blocks for span in _spans(block, inner_scope)]
        runs_at = range(_start(node), last + 1)
        if isinstance(node, _Function):  # Defining it shows nothing of a new signature.
            runs_at = inner[0][1].runs_at if inner else runs_at
        if not _does_nothing(node):
            named = inner_scope if isinstance(node, _Function) else scope
            yield last, Statement(node.lineno, ".".join(named) or MODULE, runs_at)
        yield from inner


def blocks_of(node: ast.stmt) -> Iterator[list[ast.stmt]]:
    for name in ("body", "handlers", "cases", "orelse", "finalbody"):
        block = getattr(node, name, [])
        if name in ("handlers", "cases"):
            yield from (clause.body for clause in block)
        elif block:
            yield block


def _start(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _does_nothing(node: ast.stmt) -> bool:
    is_bare_annotation = isinstance(node, ast.AnnAssign) and node.value is None
    return _is_docstring(node) or is_bare_annotation or isinstance(node, ast.Global | ast.Nonlocal)


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _docstrings(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if _is_docstring(node):
            yield node
        for block in blocks_of(node):
            yield from _docstrings(block)


def _code_lines(source: bytes) -> dict[int, str]:
    """By number, without comments, docstrings and blank lines."""
    lines = dict(enumerate((line.decode(errors="replace") for line in source.splitlines()), 1))
    with suppress(SyntaxError, ValueError, tokenize.TokenError):  # The older one may be broken.
        for token in tokenize.tokenize(io.BytesIO(source).readline):
            if token.type == tokenize.COMMENT:
                lines[token.start[0]] = token.line[: token.start[1]]
        for node in _docstrings(ast.parse(source).body):
            if _indent(lines[node.lineno]) == node.col_offset:  # No code shares its line.
                lines |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), "")
    return {n: line.rstrip().removeprefix("\ufeff") for n, line in lines.items() if line.strip()}


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
