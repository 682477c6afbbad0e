"""The step that every driver takes: run a command on the target, and have the oracle judge it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator

from kvcheck.configuration import Setup
from kvcheck.failures import Failure, Situation
from kvcheck.journal import Journal
from kvcheck.monitor import Monitor, location
from kvcheck.trace import Trace
from kvoracle import Violation, properties
from kvoracle.commands import Command


class Lockstep(ABC):
    """One engine and one oracle, from their initial state. Each layer has its subclass."""

    def __init__(self, setup: Setup, monitor: Monitor, journal: Journal) -> None:
        self.setup = setup
        self.monitor = monitor
        self.journal = journal
        self.steps: list[Command] = []
        self.ended = False
        journal.begin(setup)

    @abstractmethod
    def unchecked_operations(self) -> set[str]:
        """The methods that this layer would call, and the engine lacks."""

    @abstractmethod
    def check(self, command: Command) -> None:
        """Raise `Illegal` if the command is not legal now, or the engine lacks the operation."""

    @abstractmethod
    def situation(self, command: Command) -> Situation:
        """The circumstances in which a legal command would run now."""

    @abstractmethod
    def operation(self, command: Command) -> str:
        """The engine's method that carries the command out."""

    @abstractmethod
    def _run(self, command: Command) -> Iterator[Violation]:
        """Perform and judge. Yield what lets the sequence go on, and raise what ends it."""

    def step(self, command: Command, situation: Situation) -> list[Failure]:
        """Take a command that `check` has passed."""
        operation = self.operation(command)
        self.steps.append(command)
        self.journal.record(command, operation, situation)
        found: list[tuple[str, Violation]] = []
        try:
            for violation in self._run(command):
                found.append((self.monitor.operation, violation))
        except Violation as violation:
            crashed = isinstance(violation, properties.CrashException)
            found.append((self.monitor.operation if crashed else operation, violation))
            self.ended = True
        self.journal.done()
        if self.monitor.syncs:
            found += self._sync_violations()
        if not found:
            return []
        trace = Trace(self.setup, tuple(self.steps))
        return [Failure(trace, violation, method, situation) for method, violation in found]

    def _sync_violations(self) -> list[tuple[str, Violation]]:
        rows: dict[tuple[str, bool], dict[tuple[str, str, str], None]] = defaultdict(dict)
        for method, sync in self.monitor.syncs:
            site = f"{location(sync.file, sync.line)} in {sync.function}"
            rows[method, sync.unknown][site, "no wait", sync.operation] = None
        self.monitor.syncs.clear()
        return [
            (
                method,
                (properties.SyncUnknownOperation if unknown else properties.SyncHostWait)(sites),
            )
            for (method, unknown), sites in rows.items()
        ]
