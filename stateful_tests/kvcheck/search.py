"""The parent's side of a search: shares out the budget, and shrinks and saves what is found."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from kvcheck.bench import Selection
from kvcheck.configuration import Configuration
from kvcheck.drivers.hunt import Shift, hunt, survey
from kvcheck.drivers.replay import replay
from kvcheck.failures import Exclusion, Failure
from kvcheck.findings import Finding
from kvcheck.reducer import ATTEMPTS, Reducer
from kvcheck.report import Report
from kvcheck.trace import Trace
from kvcheck.worker import TargetLost, Worker
from kvoracle import Variant, properties

_SHIFT_STEPS = 196  # Four examples.
_FIRST_SHIFT_STEPS = 49  # One, so that every configuration has a turn early on.
# A hybrid has more to get wrong, and the all-SWA variant has only one page size to show it at.
_SHARES = {Variant.HYBRID: 4, Variant.SINGLE: 1, Variant.PURE_SWA: 3}
_HANG_RETRY_SECONDS = 2.0
_FEW_ATTEMPTS = 120  # Where each is slow, or the finding is plain from its last step alone.


@dataclass(frozen=True)
class Budget:
    seconds: float = math.inf
    steps: float = math.inf


class Search:
    """Keeps `report` current, so that it holds the findings so far whenever the search stops."""

    def __init__(self, worker: Worker, report: Report, out: Path) -> None:
        self._worker = worker
        self._report = report
        self._out = out
        self._excluded: dict[Configuration, set[Exclusion]] = defaultdict(set)
        self._costs: dict[Configuration, float] = {}
        self.activity = "loading"

    def run(self, selection: Selection, budget: Budget, seed: int) -> None:
        report = self._report
        found = self._worker.run(survey, selection)
        self._costs, report.unchecked = found.costs, found.unchecked
        report.details = found.details
        report.waste_fails |= found.waste_fails
        report.steps_by_configuration = dict.fromkeys(self._costs, 0)
        report.left_out = self._excluded
        turns = dict.fromkeys(self._costs, 0.0)
        fair_share = min(_SHIFT_STEPS, max(10, budget.steps / len(turns)))
        for number in count():
            steps_left, seconds_left = budget.steps - report.steps, budget.seconds - report.seconds
            if steps_left <= 0 or seconds_left <= 0:
                return
            configuration = min(turns, key=lambda c: (turns[c], self._costs[c]))
            cost = self._costs[configuration]
            length = _SHIFT_STEPS if turns[configuration] else _FIRST_SHIFT_STEPS
            step_count = int(min(steps_left, fair_share, length, max(20, 3 * length / cost)))
            turns[configuration] += step_count * cost / _SHARES[configuration.variant]
            excluded = self._excluded[configuration]
            self._take(
                Shift(configuration, seed << 32 | number, step_count, seconds_left, excluded)
            )

    def _take(self, shift: Shift) -> None:
        worker, report = self._worker, self._report
        self.activity = str(replace(shift.configuration, options=()))
        failures: list[Failure] = []
        worker.on_event = failures.append
        steps_before, began, interrupted = worker.step_count, time.monotonic(), True
        try:
            try:
                report.settles += worker.run(hunt, shift)
            except TargetLost as lost:
                failures.append(lost.failure)
                began += worker.hang_seconds if _is_hang(lost.failure) else 0
            finally:
                report.seconds += time.monotonic() - began
                report.steps_by_configuration[shift.configuration] += (
                    worker.step_count - steps_before
                )
            while failures:
                self._record(failures.pop(0), shift.configuration, shrink=True)
            interrupted = False
        finally:
            for failure in failures if interrupted else ():
                self._record(failure, shift.configuration, shrink=False)

    def _record(self, failure: Failure, configuration: Configuration, shrink: bool) -> None:
        if failure.ends_sequence:
            self._excluded[configuration].add(failure.exclusion)
        if self._is_known(failure):
            return
        self.activity = f"shrinking {failure.violation.name} in {failure.operation}"
        costly = _is_hang(failure) or self._costs[configuration] > 10
        brief = costly or not failure.ends_sequence
        reducer = Reducer(failure, self._attempt, _FEW_ATTEMPTS if brief else ATTEMPTS)
        patience = self._worker.hang_seconds
        try:
            if _is_hang(failure):
                self._worker.hang_seconds = min(patience, _HANG_RETRY_SECONDS)
            if shrink:
                reducer.reduce()
        finally:
            self._worker.hang_seconds = patience
            if not self._is_known(reducer.best):
                self._add(Finding(reducer.best))

    def _is_known(self, failure: Failure) -> bool:
        for finding in self._report.findings:
            if finding.covers(failure):
                finding.page_sizes.add(failure.trace.setup.geometry.page_size)
                return True
        return False

    def _add(self, finding: Finding) -> None:
        findings = self._report.findings
        for superseded in [old for old in findings if finding.covers(old.failure)]:
            findings.remove(superseded)
            finding.page_sizes |= superseded.page_sizes
            if superseded.trace_path is not None:
                superseded.trace_path.unlink(missing_ok=True)
        findings.append(finding)
        finding.save(self._out, self._report.target)

    def _attempt(self, trace: Trace) -> list[Failure]:
        try:
            return self._worker.run(replay, trace, skip_illegal=True).failures
        except TargetLost as lost:
            return [lost.failure]


def _is_hang(failure: Failure) -> bool:
    return isinstance(failure.violation, properties.CrashHang)
