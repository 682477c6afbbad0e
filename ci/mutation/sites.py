"""Where a file may be mutated, and which statement runs each place."""

import ast
from collections.abc import Iterator

Position = tuple[int, int]  # Line and column.


class Sites:
    def __init__(self, source: str) -> None:
        self._source = source
        self._tree = ast.parse(source)
        self._left_out = [_extent(node) for node in _not_behaviour(self._tree)]

    def is_left_out(self, position: Position) -> bool:
        return any(start <= position < end for start, end in self._left_out)

    def locate(self, position: Position) -> tuple[str, int]:
        """The enclosing definition, and the line of the statement: 0 if importing runs it."""
        around = [
            node
            for node in ast.walk(self._tree)  # Breadth first, so the outermost comes first.
            if isinstance(node, ast.stmt) and _extent(node)[0] <= position < _extent(node)[1]
        ]
        name = ".".join(n.name for n in around if isinstance(n, ast.FunctionDef | ast.ClassDef))
        is_in_a_body = any(isinstance(node, ast.FunctionDef) for node in around[:-1])
        return name, around[-1].lineno if is_in_a_body else 0

    def deletions(self) -> Iterator[tuple[Position, str, bool]]:
        """The source without one statement that has an effect."""
        lines = self._source.splitlines(keepends=True)
        for function in ast.walk(self._tree):
            if not isinstance(function, ast.FunctionDef):
                continue
            for node in ast.walk(function):
                if isinstance(node, ast.stmt) and _has_effect(node, function):
                    (first, column), (last, _) = _extent(node)
                    blank = " " * column + "pass" + "\n" * (last - first + 1)
                    yield (
                        (first, column),
                        "".join([*lines[: first - 1], blank, *lines[last:]]),
                        True,
                    )


def _has_effect(node: ast.stmt, function: ast.FunctionDef) -> bool:
    """Not one that first binds a name: without that, the next use would only raise."""
    if isinstance(node, ast.Assign):
        return function.name != "__init__" and not isinstance(node.targets[0], ast.Name | ast.Tuple)
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Call)
    if isinstance(node, ast.Return):
        return node.value is None
    return isinstance(node, ast.AugAssign | ast.Delete | ast.Continue | ast.Break)


def _not_behaviour(tree: ast.AST) -> Iterator[ast.expr | ast.stmt]:
    """Annotations, error messages, and the asserts that narrow a type."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Raise | ast.Assert):
            yield node
        elif isinstance(node, ast.arg | ast.AnnAssign) and node.annotation:
            yield node.annotation
        elif isinstance(node, ast.FunctionDef) and node.returns:
            yield node.returns


def _extent(node: ast.expr | ast.stmt) -> tuple[Position, Position]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
