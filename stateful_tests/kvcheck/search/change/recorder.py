"""Records, with coverage.py, which of the changed statements run in this process."""

import glob
import inspect
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import FunctionType, MethodType, ModuleType

from coverage import Coverage

from kvcheck.model.statistics import Statistics
from kvcheck.search.change.files import Change
from kvcheck.search.change.statements import Statement
from kvcheck.targets.loading.release import has_run
from kvoracle.subjects import SourceLine

Lines = dict[str, set[int]]  # By file.


class Recorder:
    def __init__(self, change: Change | None) -> None:
        self._change = change
        self._statements = {
            SourceLine(str(path), statement.line, statement.function): statement
            for path, statements in (change.python.items() if change else ())
            for statement in statements
        }
        self._executed: set[SourceLine] = set()
        self._real_paths = {line.file: os.path.realpath(line.file) for line in self._statements}
        self._is_recording = False

    @contextmanager
    def recording(self, always: bool = False) -> Iterator[None]:
        """It slows the target down, so it ends once every statement has run."""
        if not self._statements or (len(self._executed) == len(self._statements) and not always):
            yield
            return
        self._coverage.start()
        self._is_recording = True
        try:
            yield
        finally:
            self._coverage.stop()
            self.take_lines()
            self._is_recording = False

    def take_lines(self) -> Lines | None:
        """Those of the changed files that have run since the last call. None unless recording."""
        if not self._is_recording:
            return None
        with warnings.catch_warnings(action="ignore"):  # That it has seen no line.
            data = self._coverage.get_data()
        lines = {file: set(data.lines(real) or ()) for file, real in self._real_paths.items()}
        data.erase()
        self._executed |= self.statements_in(lines)
        return lines

    def statements_in(self, lines: Lines) -> set[SourceLine]:
        statements = self._statements.items()
        return {line for line, each in statements if not lines[line.file].isdisjoint(each.runs_at)}

    def add_to(self, statistics: Statistics) -> None:
        if (change := self._change) is None:
            return
        statistics.executed_lines |= self._executed
        modules = map(change.module_of, change.python)
        statistics.modules_run.update(name for name in modules if has_run(change.project, name))
        for line, statement in self._statements.items():
            if line not in self._executed and _is_replaced(change, Path(line.file), statement):
                statistics.replaced_lines.add(line)

    @cached_property
    def _coverage(self) -> Coverage:
        files = list(map(glob.escape, self._real_paths.values()))
        coverage = Coverage(
            data_file=None, config_file=False, include=files, concurrency="greenlet"
        )
        coverage.set_option("run:core", "ctrace")  # The others cannot follow greenlets.
        return coverage


def _is_replaced(change: Change, path: Path, statement: Statement) -> bool:
    """Whether kvcheck has put a function of its own under that one's name."""
    found: object = sys.modules.get(change.module_of(path))
    for name in statement.function.split("."):
        found = vars(found).get(name) if isinstance(found, ModuleType | type) else None
    if not isinstance(found, FunctionType | MethodType):
        return False
    return str(inspect.unwrap(found).__module__).startswith("kvcheck.")


current = Recorder(None)  # Of the target that this process has loaded.


def begin(change: Change | None) -> Recorder:
    """Before the target is loaded. A forked worker goes on from what its parent has seen."""
    global current
    if current._change != change:
        current = Recorder(change)
    vars(current).pop("_coverage", None)  # Its database does not survive a fork.
    return current
