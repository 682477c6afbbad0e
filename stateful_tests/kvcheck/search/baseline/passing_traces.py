"""Finds short traces that end with the same command as an accepted fault's, yet pass.

A fault that has spread, or a second one of the same property, method and situation, looks just like
the accepted one. One of these sequences failing gives it away.
"""

from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from kvcheck.drivers.sequence import RandomSequence
from kvcheck.layers import layer_named
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.lockstep.generator import Focus
from kvcheck.lockstep.replay import replay
from kvcheck.lockstep.step import Lockstep
from kvcheck.model.configuration import Configuration, DrawnSetting
from kvcheck.model.failure import Failure, Situation
from kvcheck.model.trace import Trace
from kvcheck.search.baseline.entries import fails_passing_trace
from kvcheck.search.child import emit
from kvcheck.search.reducer import Reducer
from kvcheck.search.worker import TargetLost, Worker
from kvcheck.targets.loaded import LoadedTarget
from kvoracle.commands import Command
from kvoracle.properties import Category

_SEQUENCES = 150
_LENGTH = 14
_MOST = 12
_MOST_HANGS = 10


class Passing(NamedTuple):
    trace: Trace
    situation: Situation  # Of its last step.
    kind: Hashable  # All that sets its last step apart from others with the same verb.


def find_passing_traces(worker: Worker, fault: Failure) -> tuple[Trace, ...]:
    """One for each further circumstance and each size of command, the plainest first.

    Each sequence is a job of its own, since the fault may be one that takes the worker with it.
    """
    if fault.violation.category is Category.SYNC:  # A line that waits does so at every call.
        return ()

    def passes_alike(trace: Trace, best: Passing) -> Passing | None:
        with suppress(TargetLost):
            again = worker.run(_replay, trace, fault)
            return again if again and again.kind == best.kind else None
        return None

    found: list[Passing] = []
    layer = layer_named(fault.trace.setup.layer)
    hang_count = 0
    with worker.expecting_hangs(fault.is_hang):
        for seed in range(_SEQUENCES * _LENGTH // layer.replay_cost(_LENGTH)):
            try:
                worker.run(_emit_candidates, fault, seed, on_event=found.append)
            except TargetLost as lost:
                if (hang_count := hang_count + lost.failure.is_hang) == _MOST_HANGS:
                    break
        plainest: dict[Hashable, Passing] = {}
        for each in sorted(found, key=lambda each: (len(each.situation), len(each.trace.steps))):
            plainest.setdefault(each.kind, each)
        chosen = list(plainest.values())[:_MOST]
        return tuple(
            Reducer(each, passes_alike, loosely=False).cut_steps().trace for each in chosen
        )


def _emit_candidates(loaded: LoadedTarget, fault: Failure, seed: int) -> None:
    setup, verb = fault.trace.setup, type(fault.trace.steps[-1])
    geometry = setup.geometry
    shape = setup.layer, geometry.variant, geometry.page_size, setup.options
    features = tuple(sorted(geometry.features))
    settings = tuple(DrawnSetting(name, (value,), out_of=1) for name, value in setup.settings)
    configuration = Configuration(
        *shape, features=features, forces_features=True, settings=settings
    )
    sized = _last_sized(fault.trace)
    favoured = (verb, type(sized[0])) if sized else (verb,)
    sequence = RandomSequence(loaded, configuration, SeededChoices(seed), focus=Focus(favoured))
    lockstep = sequence.lockstep
    accepted_in = fault.situation if fault.ends_sequence else frozenset()
    while len(lockstep.steps) < _LENGTH and (chosen := sequence.choose()):
        candidate = _if_it_passes(lockstep, *chosen, fault)
        if not _has_passed(lockstep, lockstep.step(*chosen), fault):
            return
        if candidate and type(chosen[0]) is verb and candidate.situation >= accepted_in:
            emit(candidate)


def _replay(loaded: LoadedTarget, trace: Trace, fault: Failure) -> Passing | None:
    lockstep, candidates = loaded.start(trace.setup), list[Passing | None]()
    failures, divergence, _ = replay(
        lockstep,
        trace.steps,
        before=lambda c, situation: candidates.append(_if_it_passes(lockstep, c, situation, fault)),
    )
    return candidates[-1] if not divergence and _has_passed(lockstep, failures, fault) else None


def _if_it_passes(
    lockstep: Lockstep, command: Command, situation: Situation, fault: Failure
) -> Passing | None:
    """The record to keep if `command` passes, if any. Call before the step is taken."""
    # Waste shows only where there is something to lose, such as a match, and the hard cases tell.
    is_waste = fault.violation.category is Category.WASTE
    cases = frozenset(lockstep.hard_cases(command, situation) if is_waste else ())
    trace, size = Trace(lockstep.setup, (*lockstep.steps, command)), 0
    if theirs := _last_sized(fault.trace):
        ours = _last_sized(trace)
        if ours is None or type(ours[0]) is not type(theirs[0]):
            return None
        size = ours[1]
    return Passing(trace, situation, (situation, size, cases))


def _last_sized(trace: Trace) -> tuple[Command, int] | None:
    """The last step that has a size. A step with none, such as a group's end, completes it."""
    size_class = layer_named(trace.setup.layer).size_class
    sizes = ((step, size_class(step, trace.setup.geometry)) for step in reversed(trace.steps))
    return next((each for each in sizes if each[1]), None)


def _has_passed(lockstep: Lockstep, failures: list[Failure], fault: Failure) -> bool:
    return not lockstep.ended and not any(
        fails_passing_trace(seen, fault.violation.name) for seen in failures
    )
