"""The engine's lines behind a finding, from one more replay under closer watch."""

from contextlib import suppress

from kvcheck.errors import CheckError
from kvcheck.lockstep.engine_calls import EngineCall, engine_calls
from kvcheck.lockstep.replay import replay
from kvcheck.model.failure import Failure, names_lines
from kvcheck.model.finding import Finding
from kvcheck.model.trace import Trace
from kvcheck.search.change import recorder
from kvcheck.search.worker import TargetLost, Worker
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import properties as p
from kvoracle.subjects import SourceLine

_ABOUT_LOCKS = p.LockLeaked, p.LockMissing, p.EvictedLocked
_LONGEST = 300  # Steps.
_MOST_CALLS = 3


def note_source(worker: Worker, finding: Finding) -> None:
    failure = finding.failure
    if finding.length > _LONGEST or isinstance(failure.violation, p.CrashHang | p.CrashDied):
        return
    with suppress(CheckError, TargetLost):  # The finding stands without them.
        finding.changed_lines, finding.calls = worker.run(_source, failure)


def calls_by_step(loaded: LoadedTarget, trace: Trace) -> list[list[EngineCall]]:
    loaded.replay(trace)  # What is imported on first use has no bearing on it.
    with engine_calls(lockstep := loaded.start(trace.setup)) as calls:
        replay(lockstep, trace.steps)
    return calls


def _source(loaded: LoadedTarget, failure: Failure) -> tuple[list[SourceLine], list[SourceLine]]:
    calls = [] if names_lines(failure.violation) else _calls(loaded, failure)
    return _changed_lines(loaded, failure.trace), calls


def _calls(loaded: LoadedTarget, failure: Failure) -> list[SourceLine]:
    """Those that last had the page or a lock. Failing that, those that the last step makes."""
    (lockstep := loaded.start(failure.trace.setup)).watch_pages()
    with engine_calls(lockstep) as steps:
        failures = replay(lockstep, failure.trace.steps).failures
    rows = (row for f in failures if f.explains(failure) for row in f.violation.differences)
    lines = [line for row in rows for line in row.subject.calls]
    if isinstance(failure.violation, _ABOUT_LOCKS):
        latest_first = (call for calls in steps[::-1] for call in calls[::-1])
        lines += (c.caller or c.function for c in latest_first if _locks(c.function.function))
    if not lines and steps:
        lines = [call.function for call in steps[-1] if not call.depth]
    return list(dict.fromkeys(lines))[:_MOST_CALLS]


def _locks(function: str) -> bool:
    return not {"lock", "unlock"}.isdisjoint(function.rpartition(".")[2].split("_"))


def _changed_lines(loaded: LoadedTarget, trace: Trace) -> list[SourceLine]:
    """Those that its steps run, the last step's first."""
    current = recorder.current
    with current.recording(always=True):
        if current.take_lines() is None:
            return []
        replay(lockstep := loaded.start(trace.setup), trace.steps[:-1])
        earlier = current.statements_in(current.take_lines() or {})
        replay(lockstep, () if lockstep.ended else trace.steps[-1:])
        last = current.statements_in(current.take_lines() or {})
    return sorted(earlier | last, key=lambda line: (line not in last, line in earlier, line))
