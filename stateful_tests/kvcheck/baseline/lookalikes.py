"""Short sequences that end as an accepted fault's does, and pass.

A second fault of the same property, method and situation looks just like the accepted one, and the
search leaves that command out after the first. One of these sequences failing gives it away.
"""

from collections.abc import Hashable
from dataclasses import replace

from kvcheck.bench import Bench
from kvcheck.configuration import Configuration
from kvcheck.drivers.walk import Walk
from kvcheck.failures import Failure
from kvcheck.lockstep import Lockstep
from kvcheck.picks import SeededPicks
from kvcheck.trace import Trace
from kvoracle import Illegal
from kvoracle.commands import Command, Release

_SEQUENCES = 150
_LENGTH = 14
_MOST = 12
_MOST_PAGES = 4  # Frees of more count as alike.


def find_lookalikes(bench: Bench, failure: Failure) -> tuple[Trace, ...]:
    """One for each further circumstance and each size of free, the plainest first."""
    setup, kind = failure.trace.setup, type(failure.trace.steps[-1])
    geometry, picks = setup.geometry, SeededPicks(0)
    configuration = Configuration(
        setup.layer,
        geometry.variant,
        geometry.page_size,
        setup.options,
        features=tuple(sorted(geometry.features)),
        forces_features=True,
    )
    found: dict[Hashable, tuple[tuple[int, int], Trace]] = {}
    for _ in range(_SEQUENCES):
        walk = Walk(bench, configuration, picks, favoured=(kind,))
        lockstep = walk.lockstep
        while len(lockstep.steps) < _LENGTH and (move := walk.choose(picks)):
            command, situation = move
            key = _likeness(lockstep, command)
            lockstep.step(command, situation)
            if lockstep.ended:
                break
            if type(command) is kind and situation >= failure.situation:
                rank = len(situation), len(lockstep.steps)
                if key not in found or rank < found[key][0]:
                    found[key] = rank, Trace(lockstep.setup, tuple(lockstep.steps))
    plainest = sorted(found.items(), key=lambda item: item[1][0])[:_MOST]
    return tuple(_shortened(bench, trace, key) for key, (_, trace) in plainest)


def _likeness(lockstep: Lockstep, command: Command) -> Hashable:
    pages = 0
    if isinstance(command, Release):
        token_count = sum(span.stop - span.start for span in command.spans)
        pages = min(lockstep.setup.geometry.pages_for(token_count), _MOST_PAGES)
    return lockstep.situation(command), pages


def _shortened(bench: Bench, trace: Trace, likeness: Hashable) -> Trace:
    for index in reversed(range(len(trace.steps) - 1)):
        shorter = replace(trace, steps=trace.steps[:index] + trace.steps[index + 1 :])
        if _passes_as(bench, shorter) == likeness:
            trace = shorter
    return trace


def _passes_as(bench: Bench, trace: Trace) -> Hashable:
    lockstep, likeness = bench.start(trace.setup), None
    for command in trace.steps:
        try:
            lockstep.check(command)
        except Illegal:
            return None
        likeness = _likeness(lockstep, command)
        lockstep.step(command, lockstep.situation(command))
        if lockstep.ended:
            return None
    return likeness
