"""Which of the engine's functions last took or freed each page.

At the scheduler layer nearly every failure shows in `step`, so this is what tells them apart.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvcheck.layers.allocator.engine import on_host
from kvcheck.lockstep.source_lines import line_of
from kvoracle import Geometry, Violation
from kvoracle.commands import Side
from kvoracle.scheduler.groups import Pool
from kvoracle.subjects import SourceLine


class PageHistory:
    def __init__(self, geometry: Geometry, is_caller: Callable[[FrameType], bool]) -> None:
        self._geometry, self._is_caller = geometry, is_caller
        self._last: dict[tuple[str, int], tuple[str, SourceLine]] = {}  # By pool and page.
        self._taken: list[tuple[Tensor, SourceLine]] = []  # Not read yet, as that would be a wait.
        self._is_frozen = False

    def freeze(self) -> None:
        """At a fault. What the engine does in the rest of its iteration did not lead to it."""
        self._is_frozen = True

    def watch(self, allocator: Any) -> None:
        self._allocator = allocator
        for name in (name for name in dir(type(allocator)) if name.startswith("alloc")):
            if callable(method := getattr(allocator, name)):
                setattr(allocator, name, self._taking(method))

    def freed(self, side: Side, slots: list[int]) -> None:
        """Call it before the free, and outside the sync watch."""
        self.catch_up()
        if not self._is_frozen:
            self._note("freed", self._caller(), np.array(slots, np.int64), side)

    def note(self, verb: str, pool: Pool, pages: Iterable[int]) -> None:
        event = verb, self._caller()
        for page in () if self._is_frozen else pages:
            self._last[pool.label, page] = event

    def catch_up(self) -> None:
        """Call it outside the sync watch."""
        for slots, line in self._taken:
            self._note("taken", line, on_host(slots).ravel(), Side.BOTH)
        self._taken.clear()

    def explain(self, violation: Violation) -> Violation:
        """The same, with the last call for each page that it names."""
        self.catch_up()
        rows = []
        for subject, due, actual in violation.differences:
            if subject.page is not None and subject.pool:
                cause = subject.cause or f"{subject.pool} pool"
                if subject.page and (last := self._last.get((subject.pool, subject.page))):
                    verb, line = last
                    actual += f" (last {verb} at {line})"
                    cause += f", {verb} in {line.function}"
                    subject = replace(subject, calls=(line,))
                subject = replace(subject, cause=cause)
            rows.append((subject, due, actual))
        return type(violation)(rows)

    def _taking(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def take(*args: Any, **kwargs: Any) -> Any:
            if isinstance(slots := method(*args, **kwargs), Tensor) and not self._is_frozen:
                self._taken.append((slots, self._caller()))
            return slots

        return take

    def _caller(self) -> SourceLine:
        frame = sys._getframe()
        while frame.f_back is not None and not self._is_caller(frame):
            frame = frame.f_back
        return line_of(frame)

    def _note(self, verb: str, line: SourceLine, slots: NDArray[Any], side: Side) -> None:
        by_pool, is_hybrid = {}, self._geometry.hybrid
        if Side.FULL in side or not is_hybrid:
            by_pool["full"] = slots
        if Side.SWA in side and is_hybrid:
            mapping = on_host(self._allocator.full_to_swa_index_mapping)
            by_pool["SWA"] = mapping.take(slots, mode="clip")
        for pool, its_slots in by_pool.items():
            for page in {*(its_slots // self._geometry.page_size).tolist()} - {0}:
                self._last[pool, page] = verb, line
