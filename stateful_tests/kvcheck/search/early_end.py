"""Ends a search against a base once it is red, as more symptoms would only delay the verdict."""

from kvcheck.search.report import Report
from kvoracle.properties import Category

_ENOUGH_FINDINGS = 3
_FURTHER_STEPS = 1000  # After the first, which may not be the most serious.


class EarlyEnd:
    def __init__(self) -> None:
        self._red_since: int | None = None

    def is_due(self, report: Report) -> bool:
        """Stalls, waste and what the base has elsewhere often prove to be old, so none counts."""
        old = {finding.failure.violation.name for finding in report.also_in_base}
        violations = (finding.failure.violation for finding in report.findings)
        count = sum(
            each.category not in (Category.STALL, Category.WASTE) and each.name not in old
            for each in violations
        )
        if not count:
            return False
        if self._red_since is None:
            self._red_since = report.statistics.steps
        steps = report.statistics.steps - self._red_since
        report.has_ended_early = count >= _ENOUGH_FINDINGS or steps >= _FURTHER_STEPS
        return report.has_ended_early
