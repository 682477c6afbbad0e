"""Distinct faults. Many failures may be one finding."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from kvcheck.model.failure import Failure
from kvcheck.model.trace import Trace
from kvoracle.properties import Category
from kvoracle.subjects import SourceLine

_MOST_CHANGED_LINES = 5
_MOST_SIGHTINGS = 12
_LONGEST_SIGHTING = 1000  # Steps.


class FindingStatus(Enum):
    NEW = auto()
    ACCEPTED = auto()  # By the baseline.
    IN_BASE = auto()
    MERGED = auto()  # Into another that is new, and has the same cause.


@dataclass
class Finding:
    failure: Failure  # Shrunk, as far as there was time to.
    status: FindingStatus = FindingStatus.NEW
    page_sizes: set[int] = field(default_factory=set)  # All at which it showed.
    trace_path: Path | None = None
    # The baseline accepts a fault like it, but lists its steps as passing.
    used_to_pass: bool = False
    is_commoner: bool = False  # The base has a fault like it, but far less often.
    old_places: set[str | None] = field(default_factory=set)  # Its places that are not new.
    found_after: float = 0.0  # Seconds of search.
    sightings: list[Trace] = field(default_factory=list)  # The first few, as they were met.
    changed_lines: list[SourceLine] = field(default_factory=list)  # That its trace runs.
    calls: list[SourceLine] = field(default_factory=list)  # That last had its page or its lock.
    merged: list["Finding"] = field(default_factory=list)
    waits_more: bool = False  # The base waits at the same lines, but fewer times.

    def __post_init__(self) -> None:
        self.page_sizes.add(self.failure.trace.setup.geometry.page_size)

    @property
    def length(self) -> int:
        return len(self.failure.trace.steps)

    @property
    def source(self) -> list[SourceLine]:
        """The engine's lines behind it. Changed ones come first, and of those the ones it names."""
        subjects = [row.subject for row in self.failure.violation.differences]
        named = [line for subject in subjects for line in (subject.line, *subject.calls) if line]
        named += self.calls
        changed = [line[:2] for line in self.changed_lines]
        lines = [line for line in named if line[:2] in changed]
        lines += [*self.changed_lines[:_MOST_CHANGED_LINES], *named]
        return list({line[:2]: line for line in lines}.values())

    def add_sightings(self, traces: Iterable[Trace]) -> None:
        self.sightings += (trace for trace in traces if len(trace.steps) <= _LONGEST_SIGHTING)
        del self.sightings[_MOST_SIGHTINGS:]

    def covers(self, failure: Failure) -> bool:
        return self.failure.code_path == failure.code_path and self.failure.explains(failure)


class Findings(list[Finding]):
    """Those of one search, of which none covers another."""

    def that_are(self, status: FindingStatus) -> list[Finding]:
        """The most serious first, and among those the shortest."""
        order, chosen = list(Category), (f for f in self if f.status is status)
        return sorted(chosen, key=lambda f: (order.index(f.failure.violation.category), f.length))

    def covering(self, failure: Failure, used_to_pass: bool = False) -> Finding | None:
        return next((f for f in self if f.used_to_pass == used_to_pass and f.covers(failure)), None)

    def add(self, new: Finding) -> list[Finding]:
        """Returns the findings that it covers, and so replaces."""
        replaced = [f for f in self if f.used_to_pass == new.used_to_pass and new.covers(f.failure)]
        for old in replaced:
            self.remove(old)
            new.page_sizes |= old.page_sizes
            new.add_sightings(old.sightings)
        self.append(new)
        return replaced

    def merge(self, others: "Findings") -> None:
        """Of two that are the same fault, the shorter stays."""
        for other in others:
            known = self.covering(other.failure, other.used_to_pass)
            if known is None or (other.covers(known.failure) and other.length < known.length):
                self.add(other)
            else:
                known.page_sizes |= other.page_sizes
                known.add_sightings(other.sightings)
