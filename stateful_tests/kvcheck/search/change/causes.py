"""One changed line can fail in many methods, variants and page sizes. That is one finding."""

from collections.abc import Hashable

from kvcheck.model.failure import names_lines
from kvcheck.model.finding import Finding, FindingStatus
from kvcheck.search.report import Report


def merge_by_cause(report: Report) -> None:
    """The most serious and shortest of each cause stays, and lists the others."""
    first: dict[Hashable, Finding] = {}
    for finding in report.findings if report.change else ():
        if (kept := first.setdefault(_cause(finding), finding)) is not finding:
            finding.status = FindingStatus.MERGED
            kept.merged.append(finding)
            kept.page_sizes |= finding.page_sizes


def _cause(finding: Finding) -> Hashable:
    failure = finding.failure
    if names_lines(failure.violation) and (places := failure.places - finding.old_places):
        return failure.violation.name, places
    # With neither a line of its own nor a changed one, nothing says that it is like another.
    return failure.violation.category, frozenset(finding.changed_lines) or id(finding)
