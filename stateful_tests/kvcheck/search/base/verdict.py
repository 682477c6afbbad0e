"""Which findings the base has too.

Where an engine has a policy, a correct change moves an old fault onto other traces. So the base is
also given the traces on which the search met the fault, and traces near those. The fault is old if
the base shows the same cause there, unless the change has made it far commoner.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from random import Random

from kvcheck.drivers.variations import variations
from kvcheck.errors import CheckError
from kvcheck.layers import layer_named
from kvcheck.model.failure import Failure
from kvcheck.model.finding import Finding, FindingStatus
from kvcheck.model.trace import Trace
from kvcheck.search.base.likeness import has_same_cause, places_on_the_base
from kvcheck.search.base.process import BaseProcess, last_waits, replay_each
from kvcheck.search.baseline.entries import places_of
from kvcheck.search.plan import Plan
from kvcheck.search.reducer import EFFORT, Reducer
from kvcheck.search.report import Report
from kvcheck.search.source import note_source
from kvcheck.search.trace_folder import TraceFolder
from kvcheck.search.worker import Worker
from kvoracle.properties import Category

Replays = Callable[[Sequence[Trace]], list[list[Failure]]]

_FAR_COMMONER = 2  # Times as often.
_ENOUGH_SIGHTINGS = 5  # To call a fault commoner. Fewer may all pass on the base by chance.
_NEAR_STEPS = 3000  # For the traces near one finding, on each side.
_FEWEST_NEAR, _MOST_NEAR = 24, 100


def excuse_old_findings(plan: Plan, report: Report, out: TraceFolder | None = None) -> None:
    """After the search, which has compared each finding on one trace alone."""
    if plan.base is None:
        return
    report.base, baseline = plan.base.name, plan.baseline.for_engine(report.info.engine)
    if report.interrupted or not (findings := [*report.findings, *report.also_in_base]):
        return
    try:
        with BaseProcess(plan.target, plan.base) as base, Worker(plan.target) as worker:
            on_target = partial(replay_each, worker)
            for finding in findings:
                as_searched = finding.status, finding.failure
                old = _old_places(finding, base, on_target)
                if finding.failure.violation.category is Category.SYNC:
                    old = _by_count_of_waits(finding, old, base, worker)
                finding.old_places |= old
                if finding.is_commoner:
                    finding.failure = _only_on_the_target(finding, base.replay, on_target)
                is_old = old and old.issuperset(baseline.new_places(finding.failure))
                finding.status = FindingStatus.IN_BASE if is_old else FindingStatus.NEW
                if not is_old and (finding.status, finding.failure) != as_searched:
                    note_source(worker, finding)
                if out is not None:
                    out.discard([finding])
                    out.save(finding, report)
    except CheckError as error:
        report.error = str(error)
    except KeyboardInterrupt:
        report.interrupted = True


def _by_count_of_waits(
    finding: Finding, old: set[str | None], base: BaseProcess, worker: Worker
) -> set[str | None]:
    """A wait whose line was split, moved or renamed is old, and one more wait is new."""
    everywhere = set(places_of(finding.failure))
    if old >= everywhere and layer_named(finding.failure.trace.setup.layer).has_policy:
        return old  # A correct change of policy may call what waits more often.
    traces = [finding.failure.trace, *sorted(finding.sightings, key=lambda t: len(t.steps))]
    counts = list(zip(last_waits(worker, traces), base.last_waits(traces), strict=True))
    more = [
        trace
        for trace, (ours, theirs) in zip(traces, counts, strict=True)
        if ours is not None and theirs is not None and ours > theirs
    ]
    if not more:
        return old if None in counts[0] else everywhere
    if not old >= everywhere:
        return old

    def attempt(trace: Trace, best: Failure) -> Failure | None:
        ours = next((f for f in replay_each(worker, [trace])[0] if f.explains(best)), None)
        if ours is None or (theirs := base.last_waits([ours.trace])[0]) is None:
            return None
        return ours if (last_waits(worker, [ours.trace])[0] or 0) > theirs else None

    if (failure := attempt(more[0], finding.failure)) is None:
        return old
    finding.failure, finding.waits_more = Reducer(failure, attempt, EFFORT // 10).reduce(), True
    return set()


def _old_places(finding: Finding, base: BaseProcess, on_target: Replays) -> set[str | None]:
    failure, on_base = finding.failure, base.replay
    layer = layer_named(failure.trace.setup.layer)
    old = places_on_the_base(base, failure)
    # A line that waits does so on every trace that reaches it. A hang takes too long to sample. And
    # a baseline's passing trace is near an old fault by its making.
    is_exact = (
        failure.violation.category is Category.SYNC or failure.is_hang or finding.used_to_pass
    )
    if is_exact or not layer.has_policy:
        return old

    def struck(replays: Replays, traces: Sequence[Trace]) -> list[set[str | None]]:
        """For each trace, the requests that the fault strikes. None for a fault that names none."""
        return [
            {f.violation.differences[0].subject.request for f in seen if has_same_cause(f, failure)}
            for seen in replays(traces)
        ]

    def is_mostly_shared(traces: Sequence[Trace], by_base: list[set[str | None]]) -> bool:
        """A long trace may hold both an old stall and a new one, so it goes by the request."""
        by_target = struck(on_target, traces)
        shared = sum(bool(ours & theirs) for ours, theirs in zip(by_target, by_base, strict=True))
        return sum(map(bool, by_target)) <= _FAR_COMMONER * shared + 1

    sightings, everywhere = finding.sightings, set(places_of(failure))
    is_old, is_rare = old >= everywhere, len(sightings) < _ENOUGH_SIGHTINGS
    if is_old and is_rare:
        return old
    sightings_on_base = struck(on_base, sightings)
    if any(sightings_on_base) and is_mostly_shared(sightings, sightings_on_base):
        return everywhere
    # Most go to the shrunk trace, whose variations are the quickest to replay.
    near = _near(sightings if is_old else [*[failure.trace] * 3, *sightings[:1]])
    near_on_base = struck(on_base, near)
    if not (is_old or any(sightings_on_base) or any(near_on_base)):
        return old
    # Where a command is left out after it fails, even a common fault has few sightings.
    if not is_rare or layer.iteration is None:
        finding.is_commoner = not is_mostly_shared(near, near_on_base)
    return set() if finding.is_commoner else everywhere


def _only_on_the_target(finding: Finding, on_base: Replays, on_target: Replays) -> Failure:
    """Shrinking may have led the finding into the old fault. This trace passes on the base."""

    def attempt(trace: Trace, best: Failure) -> Failure | None:
        ours = next((seen for seen in on_target([trace])[0] if has_same_cause(seen, best)), None)
        is_old = ours and any(has_same_cause(seen, best) for seen in on_base([ours.trace])[0])
        return None if is_old else ours

    for trace in sorted([finding.failure.trace, *finding.sightings], key=lambda t: len(t.steps)):
        if failure := attempt(trace, finding.failure):
            return Reducer(failure, attempt, EFFORT // 2).reduce()
    return finding.failure


def _near(traces: Sequence[Trace]) -> list[Trace]:
    """Variations of the traces, taking one from each in turn."""
    random, near, steps = Random(0), list[Trace](), 0
    in_turn = chain.from_iterable(zip(*(variations(t, random) for t in traces), strict=True))
    for trace in islice(in_turn, _MOST_NEAR):
        if steps > _NEAR_STEPS and len(near) >= _FEWEST_NEAR:
            break
        near.append(trace)
        steps += len(trace.steps)
    return near
