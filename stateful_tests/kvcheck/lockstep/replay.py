"""The one loop that runs given steps: in `replay`, shrinking, `explore`, the page and `export`."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from kvcheck.lockstep.step import Lockstep
from kvcheck.model.failure import Failure, Situation
from kvoracle import Illegal
from kvoracle.commands import Command


class Divergence(NamedTuple):
    """A step that is not legal on this target."""

    step: int  # Counted from 1.
    reason: str


class Replay(NamedTuple):
    failures: list[Failure]
    divergence: Divergence | None = None
    last_waits: int | None = None  # In the last step, if it ran to its end.


def replay(
    lockstep: Lockstep,
    steps: Iterable[Command],
    *,
    skip_illegal: bool = False,
    before: Callable[[Command, Situation], None] = lambda command, situation: None,
    after: Callable[[list[Failure]], None] = lambda failures: None,
) -> Replay:
    """Until the steps or the sequence end. `before` and `after` are called around each step."""
    failures: list[Failure] = []
    for number, command in enumerate(steps, 1):
        try:
            lockstep.check(command)
        except Illegal as illegal:
            if skip_illegal:
                continue
            refused = lockstep.refused
            hint = f" (step {refused} was refused for lack of room)" if refused else ""
            return Replay(failures, Divergence(number, f"{illegal}{hint}"))
        before(command, situation := lockstep.situation(command))
        after(new := lockstep.step(command, situation))
        failures += new
        if lockstep.ended:
            break
    return Replay(failures, None, None if lockstep.ended else lockstep.waits)
