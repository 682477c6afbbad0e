"""Replays a failure in the worker, and keeps a frame for each of its last steps."""

from typing import NamedTuple

from kvcheck.bench import Bench
from kvcheck.errors import CheckError
from kvcheck.failures import Failure
from kvcheck.page import limits
from kvcheck.page.changes import list_changes
from kvcheck.page.limits import Json
from kvcheck.page.marks import find_marks
from kvcheck.page.moment import Moment, read_moment
from kvcheck.page.pools import draw_mapping, draw_pool
from kvcheck.page.strips import draw_copies, draw_prefixes, draw_rows
from kvcheck.worker import TargetLost, Worker, emit
from kvoracle import Illegal, Violation, properties


class Recording(NamedTuple):
    frames: list[Json]  # Of consecutive steps. Step 0 is the state before the first.
    violation: Violation  # As it showed this time, so that it names the pages that are drawn.
    problem: str = ""  # Why the frames stop early, or do not show the failure.


def record(failure: Failure, worker: Worker) -> Recording:
    frames: list[Json] = []
    listener, worker.on_event = worker.on_event, frames.append
    try:
        return Recording(frames, *worker.run(_replay, failure))
    except TargetLost as lost:
        step, ending = len(lost.failure.trace.steps), lost.failure.violation.differences[0].actual
        problem = f"The process was lost in step {step} ({ending}), and its state with it."
    except CheckError as error:
        problem = f"The replay for this page stopped: {error}."
    finally:
        worker.on_event = listener
    return Recording(frames, failure.violation, problem)


def _replay(bench: Bench, failure: Failure) -> tuple[Violation, str]:
    """Each frame is emitted at once, in case the next step kills the process."""
    lockstep, steps, found = (
        bench.start(failure.trace.setup),
        failure.trace.steps,
        failure.violation,
    )
    is_cache = failure.trace.setup.layer == "cache"
    first_drawn = max(0, len(steps) + 1 - limits.FRAMES)
    before, again = read_moment(lockstep), None
    if first_drawn == 0:
        emit(draw_frame(0, before, before, None, is_cache))
    for number, command in enumerate(steps, 1):
        is_last = number == len(steps)
        if is_last and isinstance(found, properties.CrashHang):
            return found, f"Step {number} never returned, so there is no state after it."
        try:
            lockstep.check(command)
        except Illegal as illegal:
            return found, f"The replay for this page diverged at step {number}: {illegal}."
        failures = lockstep.step(command, lockstep.situation(command))
        if is_last:
            again = next((f.violation for f in failures if f.symptom == failure.symptom), None)
        if number >= first_drawn - 1:
            moment = read_moment(lockstep)
            if number >= first_drawn:
                emit(draw_frame(number, moment, before, again, is_cache))
            before = moment
        if lockstep.ended and not is_last:
            return found, f"The replay for this page ended early, at step {number}."
    if again is None:
        return found, "It did not fail in this way when it was replayed for this page."
    return again, ""


def draw_frame(
    step: int, moment: Moment, before: Moment, violation: Violation | None, is_cache: bool
) -> Json:
    marks = find_marks(moment, violation)
    return {
        "step": step,
        "inGroup": moment.in_group,
        "changes": list_changes(moment, before, marks),
        "rows": draw_rows(moment, before, marks[0]),
        "copies": draw_copies(moment),
        "tiers": [
            {
                "pools": [draw_pool(tier, earlier, i, marked) for i in range(len(tier.pools))],
                "mapping": draw_mapping(tier, earlier, marked),
                "prefixes": draw_prefixes(tier, earlier, marked) if is_cache else None,
            }
            for tier, earlier, marked in zip(moment.tiers, before.tiers, marks, strict=True)
        ],
    }
