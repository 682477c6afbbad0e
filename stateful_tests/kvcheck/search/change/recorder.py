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


class Recorder:
    def __init__(self, change: Change | None) -> None:
        self._change = change
        self._statements = {
            SourceLine(str(path), statement.line, statement.function): statement
            for path, statements in (change.python.items() if change else ())
            for statement in statements
        }
        self._executed: set[SourceLine] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """It slows the target down, so it ends once every statement has run."""
        if len(self._executed) == len(self._statements):
            yield
            return
        with self.recording_anew() as executed:
            yield
        self._executed |= executed

    @contextmanager
    def recording_anew(self) -> Iterator[set[SourceLine]]:
        """The set is filled at the end."""
        executed: set[SourceLine] = set()
        coverage = self._coverage
        coverage.start()
        try:
            yield executed
        finally:
            coverage.stop()
        with warnings.catch_warnings(action="ignore"):  # That it has seen no line.
            data = coverage.get_data()
        lines = {file: set(data.lines(file) or ()) for file in data.measured_files()}
        data.erase()
        for line, statement in self._statements.items():
            if not lines.get(os.path.realpath(line.file), set()).isdisjoint(statement.runs_at):
                executed.add(line)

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
        files = [glob.escape(os.path.realpath(file)) for file in {s.file for s in self._statements}]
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
