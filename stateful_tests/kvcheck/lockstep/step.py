"""The step that every driver takes: run a command on the target, and have the oracle judge it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kvcheck.errors import OutOfMemory
from kvcheck.lockstep.journal import Journal
from kvcheck.lockstep.layer import Layer
from kvcheck.lockstep.monitor import Monitor
from kvcheck.lockstep.view import StateView
from kvcheck.model.configuration import Setup
from kvcheck.model.failure import CodePath, Exclusion, Failure, Situation, Symptom, ends_sequence
from kvcheck.model.statistics import Statistics
from kvcheck.model.trace import Trace
from kvoracle import Illegal, Violation, properties, subjects
from kvoracle.commands import Command
from kvoracle.subjects import SourceLine

LIGHT_STEPS = 400  # Between two whole comparisons, where the pools are large.

Found = list[tuple[str, Violation]]  # Each with the target's method in which it showed.


@dataclass
class Lockstep(ABC):
    """One engine and one oracle, from their initial state. Each layer has its subclass."""

    layer: Layer
    engine: Any
    setup: Setup
    monitor: Monitor
    journal: Journal
    statistics: Statistics

    def __post_init__(self) -> None:
        self.oracle: Any
        self.steps: list[Command] = []
        self.ended = False
        self.refused = 0  # The number of the latest step that the engine refused.
        self.waits = 0  # In the latest step.
        # Up to this step, a layer may leave all but the command's own outcome to `compare_whole`.
        self.light_steps = 0.0
        self.reached: set[str] = set()  # Hard cases.
        self._symptoms: set[Symptom] = set()
        self._code_path = CodePath.of(self.setup)
        self.journal.begin(self.setup, keeps_steps=self.monitor.keeps_steps)

    @abstractmethod
    def offers(self, kind: type[Any]) -> bool:
        """Whether this engine can be given that kind of command at all."""

    @abstractmethod
    def unchecked_operations(self) -> set[str]:
        """The methods that this layer would call, and the engine lacks."""

    @abstractmethod
    def check(self, command: Any) -> None:
        """Raise `Illegal` if the command is not legal now, or the engine lacks the operation."""

    @abstractmethod
    def situation(self, command: Any) -> Situation:
        """The circumstances in which a legal command would run now."""

    @abstractmethod
    def hard_cases(self, command: Any, situation: Situation) -> Iterable[str]:
        """Those that a legal command would reach now."""

    @abstractmethod
    def operation(self, command: Any) -> str:
        """The engine's method that carries the command out."""

    @abstractmethod
    def view(self) -> StateView:
        """The state as the HTML page draws it."""

    @abstractmethod
    def _run(self, command: Any) -> Iterator[Violation]:
        """Perform and judge. Yield what lets the sequence go on, and raise what ends it."""

    def _compare_whole(self) -> None:  # noqa: B027
        """Raise what light steps have left unseen."""

    def watch_pages(self) -> None:  # noqa: B027
        """From now on, a violation names the engine's calls that last had its pages."""

    def fingerprint(self) -> Hashable:
        """Engine state that the oracle does not model, so that `explore` does not merge it."""
        return ()

    def calls(self) -> tuple[str, ...]:
        """What each step so far became in the engine. Empty if the steps themselves say that."""
        return ()

    def situation_if_allowed(
        self, command: Command, excluded: Container[Exclusion]
    ) -> Situation | None:
        """The command's situation, or None if it is illegal now or is to be left out."""
        try:
            self.check(command)
        except Illegal:
            return None
        situation = self.situation(command)
        return None if (command.verb, situation) in excluded else situation

    def step(self, command: Command, situation: Situation) -> list[Failure]:
        """Take a command that `check` has passed."""
        operation, statistics = self.operation(command), self.statistics
        self.steps.append(command)
        self.journal.record(command, operation, situation)
        statistics.unwatched_steps += not self.monitor.watches
        self._reach(self.hard_cases(command, situation))
        found: Found = []
        try:
            for violation in self._run(command):
                found.append((self.monitor.operation, violation))
        except Violation as violation:
            crashed = isinstance(violation, properties.CrashException)
            if crashed and self.setup.is_huge and _is_lack_of_memory(violation.__cause__):
                raise OutOfMemory from violation
            found.append((self.monitor.operation if crashed else operation, violation))
            self.ended = True
        self.journal.done()
        if not self.ended and self._has_worked(command):
            statistics.completed.add((self._code_path, type(command)))
        self.waits = len(self.monitor.syncs)
        if self.waits:
            found += self._take_waits()
        while self.monitor.out_of_bounds:
            method, line, access = self.monitor.out_of_bounds.pop(0)
            row = subjects.source(line), "in bounds", access
            found.append((method, properties.CrashOutOfBounds([row])))
        return self._new_failures(found, situation) if found else []

    def compare_whole(self) -> list[Failure]:
        """After light steps. A failure names the last of them, though any may have caused it."""
        try:
            self._compare_whole()
        except Violation as violation:
            self.ended = True
            return self._new_failures([(self.operation(self.steps[-1]), violation)], frozenset())
        return []

    def _has_worked(self, command: Command) -> bool:
        return self.refused != len(self.steps)

    def _reach(self, hard_cases: Iterable[str]) -> None:
        for name in {*hard_cases}:
            self.reached.add(name)
            self.statistics.hard_cases[name] += 1

    def _new_failures(self, found: Found, situation: Situation) -> list[Failure]:
        """A non-fatal symptom is reported once per sequence, as each failure copies the trace."""
        failures, rules = [], self.layer.rules
        for method, violation in found:
            symptom = rules.symptom(violation, method)
            if ends_sequence(violation) or symptom not in self._symptoms:
                self._symptoms.add(symptom)
                trace = Trace(self.setup, tuple(self.steps))
                failures.append(rules.failure(trace, violation, method, situation, self.calls()))
        return failures

    def _take_waits(self) -> Found:
        groups: dict[tuple[str, bool, str], dict[tuple[SourceLine, str], None]] = defaultdict(dict)
        for method, sync in self.monitor.syncs:
            group = groups[method, sync.unknown, self.layer.rules.group_of_wait(sync.function)]
            group[SourceLine(sync.file, sync.line, sync.function), sync.operation] = None
        self.monitor.syncs.clear()
        kinds = properties.SyncHostWait, properties.SyncUnknownOperation
        return [
            (method, kinds[unknown]((subjects.source(at), "no wait", what) for at, what in waits))
            for (method, unknown, _), waits in groups.items()
        ]


def _is_lack_of_memory(error: BaseException | None) -> bool:
    """torch raises `OutOfMemoryError` only for a GPU."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or "can't allocate memory" in str(error)
