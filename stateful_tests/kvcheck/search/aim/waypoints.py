"""The way to a changed statement. A sequence that gets part of the way is worth going on from."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvcheck.search.aim.clues import SourceFile
from kvcheck.search.aim.hints import Hints
from kvcheck.search.change.files import Change
from kvcheck.search.change.statements import MODULE, Statement, blocks_of


class Waypoint(NamedTuple):
    """It is passed when any of its lines runs."""

    file: str
    lines: range


class Goal(NamedTuple):
    function: str
    way: tuple[Waypoint, ...]  # From the statement itself back to its whole file.
    hints: Hints

    @property
    def file(self) -> Path:
        return Path(self.way[0].file)


def goals_of(change: Change) -> list[Goal]:
    goals = []
    for path, statements in change.python.items():
        if not statements:
            continue
        file = SourceFile(path)
        for statement in statements:
            spans = [range(sys.maxsize), *_before(file.body, statement, in_function=False)]
            spans += [] if statement.function == MODULE else [statement.runs_at]
            way = tuple(Waypoint(str(path), lines) for lines in reversed(spans))
            goals.append(Goal(statement.function, way, Hints(file.clues_to(statement.line))))
    return goals


def _before(block: list[ast.stmt], statement: Statement, in_function: bool) -> Iterator[range]:
    """Its class, and then the statements of its function that always run before it."""
    for node in block:
        lines = range(node.lineno, (node.end_lineno or 0) + 1)
        if node.lineno >= statement.line:
            return
        if in_function or (isinstance(node, ast.ClassDef) and statement.line in lines):
            yield lines
        if statement.line in lines:
            is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            inner = [each for each in blocks_of(node) if each[0].lineno <= statement.line]
            yield from _before(inner[-1] if inner else [], statement, in_function or is_function)
