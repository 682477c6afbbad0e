"""Runs the steps of a trace."""

from typing import NamedTuple

from kvcheck.bench import Bench
from kvcheck.failures import Failure
from kvcheck.trace import Trace
from kvoracle import Illegal


class Divergence(NamedTuple):
    step: int  # Counted from 1.
    reason: str


class Replay(NamedTuple):
    failures: list[Failure]
    divergence: Divergence | None = None


def replay(bench: Bench, trace: Trace, skip_illegal: bool = False) -> Replay:
    lockstep = bench.start(trace.setup)
    failures: list[Failure] = []
    for number, command in enumerate(trace.steps, 1):
        try:
            lockstep.check(command)
        except Illegal as illegal:
            if skip_illegal:
                continue
            hint = f" (step {lockstep.refused} was refused for lack of room)"
            return Replay(
                failures, Divergence(number, f"{illegal}{hint if lockstep.refused else ''}")
            )
        failures += lockstep.step(command, lockstep.situation(command))
        if lockstep.ended:
            break
    return Replay(failures)
