"""The device, the model and the clients that an engine sees: each call goes to the oracle."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from kvcheck.protocol.scheduler import Contents, Drafting, Load, Output, Pool, Row, Slots, Snapshot
from kvoracle import Violation
from kvoracle.scheduler.oracle import SchedulerOracle

R = TypeVar("R")


class Judged:
    """Keeps what the oracle finds, since an exception would run through the engine's own code."""

    def __init__(self, oracle: SchedulerOracle, on_fault: Callable[[], None]) -> None:
        self._oracle, self._on_fault = oracle, on_fault
        self.survived: list[Violation] = []
        self.fault: Violation | None = None

    def forward(self, rows: Sequence[Row]) -> list[list[int]]:
        sampled: list[list[int]] = []
        self._collect(self._oracle.forward(rows, sampled) if rows else ())
        return sampled + [[0] for _ in rows[len(sampled) :]]

    def receive(self, output: Output) -> None:
        self._collect(self._oracle.receive(output))

    def flushed(self) -> None:
        self._oracle.flushed()

    def inspect(self, snapshot: Snapshot) -> None:
        self._judge(self._oracle.inspect, snapshot)

    def copy(self, pool: Pool, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._judge(self._oracle.memory.copy, pool, sources, targets)

    def clear(self, pool: Pool, slots: Sequence[int]) -> None:
        self._judge(self._oracle.memory.clear, pool, slots)

    def save(self, pool: Pool, slots: Sequence[int]) -> Contents:
        return self._oracle.memory.read(pool, slots)

    def restore(self, pool: Pool, slots: Sequence[int], contents: Contents) -> None:
        self._judge(self._oracle.restore, pool, slots, contents)

    def reread(self, row: Row, tables: Slots) -> None:
        self._judge(self._oracle.reread, row, tables)

    def draft(self, passes: Sequence[Drafting]) -> list[list[int]]:
        return self._judge(self._oracle.draft, passes) or [[0] * each.drafts for each in passes]

    def accepted(self, rows: Sequence[Row]) -> list[int]:
        return self._judge(self._oracle.accepted, rows) or [0] * len(rows)

    def load(self, load: Load, steps_in_flight: int) -> None:
        self._judge(self._oracle.load, load, steps_in_flight)

    def landed(self, name: str, stop: int) -> int:
        return self._judge(self._oracle.landed, name, stop) or 0

    def _collect(self, violations: Iterable[Violation]) -> None:
        self._judge(self.survived.extend, violations)

    def _judge(self, function: Callable[..., R], *arguments: Any) -> R | None:
        if self.fault is None:
            try:
                return function(*arguments)
            except Violation as violation:
                self.fault = violation
                self._on_fault()
        return None
