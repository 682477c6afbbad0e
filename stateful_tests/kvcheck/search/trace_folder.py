"""`--out`: each finding's trace, written as soon as it is found."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kvcheck.errors import CheckError
from kvcheck.layers.trace_format import format_trace
from kvcheck.model.failure import Failure
from kvcheck.model.files import write_text
from kvcheck.model.finding import Finding, FindingStatus
from kvcheck.search.report import Report


def trace_file(failure: Failure, target_name: str) -> tuple[str, str]:
    """Its name and its text."""
    violation, geometry = failure.violation, failure.trace.setup.geometry
    comments = [f"Found in {target_name}, in {failure.operation}.", str(violation)]
    text = format_trace(failure.trace, violation.name, comments)
    # Named by content too, so that no run overwrites another's trace.
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    stem = f"{violation.name}-{failure.operation}-{geometry.variant}-p{geometry.page_size}"
    return f"{stem}-{digest}.trace", text


class TraceFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._of_earlier_runs = set(path.glob("*.trace"))

    def save(self, finding: Finding, report: Report) -> None:
        """If it cannot be written, the report keeps the finding and gets the error."""
        if finding.status is FindingStatus.IN_BASE:
            finding.trace_path = None
            return
        name, text = trace_file(finding.failure, report.target)
        try:
            write_text(self._path / name, text)
            finding.trace_path = self._path / name
        except CheckError as error:
            finding.trace_path, report.error = None, report.error or str(error)

    def discard(self, findings: Iterable[Finding]) -> None:
        for path in {finding.trace_path for finding in findings} - self._of_earlier_runs:
            with suppress(OSError):
                if path is not None:
                    path.unlink()
