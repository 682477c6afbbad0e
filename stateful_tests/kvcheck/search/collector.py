"""Turns failures into findings: shrinks each new one, asks the baseline, and saves its trace."""

from kvcheck.model.failure import CodePath, Failure, Symptom
from kvcheck.model.finding import Finding, FindingStatus
from kvcheck.model.trace import Trace
from kvcheck.search.base.likeness import places_on_the_base
from kvcheck.search.base.process import BaseProcess
from kvcheck.search.baseline.entries import Baseline, places_of
from kvcheck.search.reducer import EFFORT, Reducer, same_fault
from kvcheck.search.report import Report
from kvcheck.search.source import note_source
from kvcheck.search.trace_folder import TraceFolder
from kvcheck.search.worker import Worker

_MOST_HANGS = 20  # In shrinking one failure, since each takes seconds.
_OFTEN = 3  # Sightings.
_SLOW_STEP = 10  # A `Target.step_cost` above this gets less shrinking.


class Collector:
    """Keeps the report current, so that it holds the findings so far whenever the search stops."""

    def __init__(
        self, worker: Worker, report: Report, out: TraceFolder | None, base: BaseProcess | None
    ) -> None:
        self.baseline = Baseline()
        self.shrinking: Failure | None = None
        self._worker, self._report, self._out = worker, report, out
        self._base, self._hangs_left = base, 0

    def symptoms(self) -> set[tuple[CodePath, Symptom]]:
        return {(f.failure.code_path, f.failure.symptom) for f in self._report.all_findings}

    def settings_to_avoid(self, layer: str) -> tuple[frozenset[str], ...]:
        """Those of each fault that keeps ending sequences, where no command can be left out."""
        return tuple(
            finding.failure.trace.setup.switches
            for finding in self._report.all_findings
            if finding.failure.ends_sequence and finding.failure.exclusion is None
            if finding.failure.code_path.layer == layer and len(finding.sightings) >= _OFTEN
            if finding.failure.trace.setup.switches
        )

    def record(self, failure: Failure, cost: float = 1, *, shrink: bool) -> None:
        if self._is_known(failure, failure.trace):
            return
        if self._is_on_the_base(failure):  # Shrinking it would take time, and show nobody anything.
            (finding := Finding(failure, FindingStatus.IN_BASE)).add_sightings([failure.trace])
            self._add(finding)
            return
        # Less where each attempt is slow, or the finding is plain from its last step alone.
        is_worth_less = failure.is_hang or cost > _SLOW_STEP or not failure.ends_sequence
        reducer = Reducer(failure, same_fault(self._replay), EFFORT // (10 if is_worth_less else 1))
        self.shrinking, self._hangs_left = failure, _MOST_HANGS
        try:
            if shrink:
                with self._worker.expecting_hangs(failure.is_hang):
                    reducer.reduce()
        finally:
            self.shrinking = None
            if not self._is_known(reducer.best, failure.trace):
                (finding := Finding(reducer.best)).add_sightings([failure.trace])
                self._add(finding)

    def note_sources(self) -> None:
        for finding in self._report.findings:
            note_source(self._worker, finding)

    def record_regression(self, failure: Failure) -> None:
        """A `passing` trace now fails. It is not shrunk, or it could become the accepted fault."""
        if self.baseline.new_places(failure):  # No entry accepts it, so it is new like any other.
            self.record(failure, shrink=True)
        elif not self._report.all_findings.covering(failure, used_to_pass=True):
            self._add(Finding(failure, used_to_pass=True))

    def _is_on_the_base(self, failure: Failure) -> bool:
        if self._base is None or not self.baseline.new_places(failure):
            return False
        return places_on_the_base(self._base, failure).issuperset(places_of(failure))

    def _is_known(self, failure: Failure, sighting: Trace) -> bool:
        self._report.baseline.fired.update(self.baseline.matching(failure))
        if known := self._report.all_findings.covering(failure):
            known.page_sizes.add(failure.trace.setup.geometry.page_size)
            known.add_sightings([sighting])
        return known is not None

    def _add(self, finding: Finding) -> None:
        report = self._report
        finding.found_after = report.statistics.seconds
        if new_places := self.baseline.new_places(finding.failure):
            finding.old_places |= finding.failure.places.difference(new_places)
        elif not finding.used_to_pass:
            finding.status = FindingStatus.ACCEPTED
        replaced = report.all_findings.add(finding)
        if self._out is not None:
            self._out.discard(replaced)
            self._out.save(finding, report)

    def _replay(self, trace: Trace) -> list[Failure]:
        if not self._hangs_left:
            return []
        failures = self._worker.replay(trace, loosely=True).failures
        self._hangs_left -= any(failure.is_hang for failure in failures)
        return failures
