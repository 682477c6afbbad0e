"""`--base`: a finding is not new if its trace fails in the same way on the code before the change.

A baseline knows only what an earlier search met, and an old fault can have rare symptoms.
"""

import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from kvcheck.baseline.entries import Baseline, places_of
from kvcheck.bench import Bench
from kvcheck.drivers.replay import replay
from kvcheck.errors import CheckError
from kvcheck.failures import Failure
from kvcheck.report import Report
from kvcheck.targets import project_named
from kvcheck.targets.source import locate
from kvcheck.trace import Trace
from kvcheck.worker import TargetLost, Worker, die_with_parent


def check_base(base: str, target: str) -> None:
    """A base that is really the target would excuse every finding."""
    # A user's module could import its engine from anywhere, the target's own folder included.
    if (project := project_named(target.strip())) is None:
        raise CheckError(f"--base is for SGLang and FreeToken; give {target} a baseline instead")
    if locate(project, base).package == locate(project, target.strip()).package:
        raise CheckError(f"--base {base} is the same code as the target")


def excuse_old_findings(report: Report, base: str, baseline: Baseline, hang_seconds: float) -> None:
    report.base = base
    if not report.findings:
        return
    traces = [finding.failure.trace for finding in report.findings]
    # A new interpreter, since this one has the target's modules under the same names.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), die_with_parent) as process:
        try:
            replays = process.submit(
                _replay_all, base, report.device, hang_seconds, traces
            ).result()
        except (CheckError, BrokenExecutor) as error:
            report.error = f"cannot compare with --base {base}: {error}"
            return
    for finding, there in zip(list(report.findings), replays, strict=True):
        failure = finding.failure
        old = {place for f in there if _is_alike(f, failure) for place in places_of(f)}
        finding.old_places |= old
        if old and old.issuperset(baseline.for_engine(report.engine).new_places(failure)):
            report.findings.remove(finding)
            report.also_in_base.append(finding)


def _is_alike(one: Failure, other: Failure) -> bool:
    same_step = len(one.trace.steps) == len(other.trace.steps)
    return one.symptom[:2] == other.symptom[:2] and (same_step or not one.ends_sequence)


def _replay_all(
    base: str, device: str, hang_seconds: float, traces: list[Trace]
) -> list[list[Failure]]:
    with Worker(base, device, hang_seconds) as worker:
        return [_failures(worker, trace) for trace in traces]


def _failures(worker: Worker, trace: Trace) -> list[Failure]:
    try:
        setup, _ = worker.run(Bench.adopt, trace.setup)
    except CheckError:  # It lacks that part, so all that is found there is new.
        return []
    try:
        return worker.run(replay, Trace(setup, trace.steps)).failures
    except TargetLost as lost:
        return [lost.failure]
