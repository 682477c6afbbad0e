"""The outcome of a search or a replay, and its verdict. `kvcheck.output` writes it out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kvcheck.layers import layer_named
from kvcheck.model.configuration import Configuration
from kvcheck.model.finding import Finding, Findings, FindingStatus
from kvcheck.model.statistics import Statistics
from kvcheck.search.baseline.entries import BaselineOutcome
from kvcheck.search.change.account import Account, account_of
from kvcheck.search.change.files import Change
from kvoracle.properties import Category


class TargetInfo(NamedTuple):
    engine: str = ""  # The target's name in a baseline.
    unchecked: dict[Configuration, set[str]] = {}  # The operations that each lacks.  # noqa: RUF012
    adapted_layers: tuple[str, ...] = ()  # Layers whose unchecked operations the adapter lacks.
    default_work: int = 1
    root: Path | None = None


@dataclass
class Report:
    target: str
    device: str
    seeds: list[int] = field(default_factory=list)  # One for each process. A replay has none.
    waste_fails: bool = False
    interrupted: bool = False
    error: str | None = None  # Why checking could not go on.
    info: TargetInfo = field(default_factory=TargetInfo)
    statistics: Statistics = field(default_factory=Statistics)
    all_findings: Findings = field(default_factory=Findings)
    baseline: BaselineOutcome = field(default_factory=BaselineOutcome)
    base: str | None = None
    change: Change | None = None
    is_untouched: bool = False  # The change is in nothing that is loaded, so there was no search.
    needs_every_line: bool = False
    has_ended_early: bool = False  # Before its budget, because it was red.

    @property
    def seed(self) -> int | None:
        return self.seeds[0] if self.seeds else None

    @property
    def findings(self) -> list[Finding]:
        """The new ones."""
        return self.all_findings.that_are(FindingStatus.NEW)

    @property
    def accepted(self) -> list[Finding]:
        return self.all_findings.that_are(FindingStatus.ACCEPTED)

    @property
    def also_in_base(self) -> list[Finding]:
        return self.all_findings.that_are(FindingStatus.IN_BASE)

    @property
    def changes(self) -> Account | None:
        return account_of(self.change, self.statistics) if self.change else None

    @property
    def lacks_lines(self) -> bool:
        return (
            self.needs_every_line and (changes := self.changes) is not None and bool(changes.missed)
        )

    def relative(self, file: str) -> str:
        """From the engine's root, if it lies there."""
        path, root = Path(file), self.info.root or Path.cwd()
        return path.relative_to(root).as_posix() if path.is_relative_to(root) else file

    @property
    def failed(self) -> bool:
        return any(map(self.counts, self.findings))

    @property
    def exit_status(self) -> int:
        if self.failed and self.error is None:
            return 1
        is_incomplete = self.interrupted or self.unexercised() or self.lacks_lines
        return 2 if self.error is not None or is_incomplete else 0

    def counts(self, finding: Finding) -> bool:
        return self.waste_fails or finding.failure.violation.category is not Category.WASTE

    def unexercised(self) -> dict[str, str]:
        """The layers of which too little has run to call them checked, with the reasons."""
        gaps, by_configuration = {}, self.statistics.steps_by_configuration
        has_searched = self.seeds and not self.is_untouched
        for layer in dict.fromkeys(c.layer for c in by_configuration) if has_searched else ():
            if gap := _gap_in(layer, self.statistics):
                steps = sum(n for c, n in by_configuration.items() if c.layer == layer)
                gaps[layer] = f"{gap}, in {steps:,} steps" if steps else "it got no step"
        return gaps

    def merge(self, other: "Report") -> None:
        """Adds the report of a parallel process that ran the same search with another seed."""
        seconds = max(self.statistics.seconds, other.statistics.seconds)
        self.statistics.add(other.statistics)
        self.statistics.seconds = seconds
        self.all_findings.merge(other.all_findings)
        self.baseline.fired |= other.baseline.fired
        self.seeds += other.seeds
        self.interrupted |= other.interrupted
        self.has_ended_early |= other.has_ended_early
        self.error = self.error or other.error


def _gap_in(name: str, statistics: Statistics) -> str | None:
    """Why the layer does not count as checked: no allocation or no release ever succeeded."""
    layer = layer_named(name)
    never_granted = sorted(statistics.denied - statistics.completed, key=str)
    for path, kind in never_granted:
        if path.layer == name and kind in layer.allocations:
            sizes = "above page size 1" if path.paged else "at page size 1"
            return f"no {kind.verb} was granted in the {path.variant} variant {sizes}"
    done = {kind for path, kind in statistics.completed if path.layer == name}
    if done.isdisjoint(layer.allocations):
        return "nothing was allocated"
    return None if any(issubclass(k, layer.releases) for k in done) else "nothing was released"
