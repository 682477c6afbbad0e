"""The engine's lines behind each finding."""

from kvcheck.errors import CheckError
from kvcheck.model.trace import Trace
from kvcheck.search.change import recorder
from kvcheck.search.report import Report
from kvcheck.search.worker import TargetLost, TargetSpec, Worker
from kvcheck.targets.loaded import LoadedTarget
from kvoracle.subjects import SourceLine


def note_changed_lines(target: TargetSpec, report: Report) -> None:
    """Gives each new finding the changed lines that its trace runs, the latest step's first."""
    if target.change is None or not target.change.python or report.interrupted:
        return
    if not (findings := [f for f in report.findings if not f.failure.is_hang]):
        return
    with Worker(target) as worker:
        for finding in findings:
            try:
                finding.changed_lines = worker.run(_changed_lines, finding.failure.trace)
            except (CheckError, TargetLost):  # The finding stands without them.
                continue


def _changed_lines(loaded: LoadedTarget, trace: Trace) -> list[SourceLine]:
    loaded.replay(trace)  # What is imported on first use has no bearing on this finding.
    with recorder.current.recording_anew() as before_the_last:
        loaded.replay(Trace(trace.setup, trace.steps[:-1]))
    with recorder.current.recording_anew() as in_all:
        loaded.replay(trace)
    return sorted(in_all, key=lambda line: (line in before_the_last, line))
