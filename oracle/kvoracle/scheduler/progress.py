"""What was accepted finishes or is refused.

- While a request is open and the engine is neither paused nor waiting for a load or a copy, it
  does not stand idle for long.
- Nor does it keep computing what it has computed before.
- A request leaves the batch within a few steps of its abort, or of its end. One that is retracted
  after its abort may compute its tokens again first.

A stall names one request, as the likely head of the queue. Its client may then abort that one, and
the others must go on.
"""

from collections.abc import Iterator
from dataclasses import replace

from kvoracle import Violation, properties, subjects
from kvoracle.scheduler.state import Request, SchedulerState, Stage
from kvoracle.subjects import Subject

PATIENCE = 16  # Idle iterations. An engine may hold requests back for a few, to batch them.
COPYING_PATIENCE = 64  # Iterations. One copy may lead to another, but not for ever.
LATE_ROWS = 4  # Steps that were planned, or were in flight, when the engine could first know.
_HOLDING = Stage.LOADED, Stage.MID_PROMPT, Stage.DECODING
_LAST_PAGES = 3
_REPEATS = 4  # Times that all open requests may be computed again before one gets further.


def judge_late_row(request: Request) -> Iterator[Violation]:
    """After a row of a request that has been aborted or has ended."""
    if request.late_rows != LATE_ROWS + 1:
        return
    subject, ran = subjects.request(request.name), f"in {request.late_rows} more steps"
    if request.ending is not None:
        raise properties.RequestOutlived([(subject, "out of the batch", ran)])
    cause = f"aborted when {request.aborted_when}" + ", then retracted" * request.may_start_over
    yield properties.StallAbort([(replace(subject, cause=cause), "aborted", ran)])


def judge_progress(state: SchedulerState) -> Violation | None:
    if state.idle_iterations >= PATIENCE:
        suspect = _described(state, likely_head(state))
        return properties.StallWaiting([(suspect, "run or refused", f"{PATIENCE} idle iterations")])
    if state.repeated_tokens > _REPEATS * sum(r.longest for r in state.open.values()) + PATIENCE:
        repeated = f"{state.repeated_tokens} tokens computed again"
        return properties.StallLivelock([(_described(state, likely_head(state)), "on", repeated)])
    return None


def likely_head(state: SchedulerState) -> Request:
    """One that holds pages, or else the one that is hardest to fit."""
    return max(
        state.open.values(),
        key=lambda r: (r.stage in _HOLDING, r.longest, len(r.prompt)),
    )


def _fit(state: SchedulerState, request: Request) -> str:
    """A context is a promise of room, and only its last pages test how exact that is."""
    if context := state.terms.context:
        is_near = request.longest > context - _LAST_PAGES * state.geometry.page_size
        return "near the end of the context" if is_near else "well within the context"
    if state.has_open_sessions:
        pool = state.tight_pool(request, kept=state.session_lengths)
        room = f"the {pool.label} pool tight beside them" if pool else "room in every pool"
        return f"with sessions open and {room}"
    pool = state.tight_pool(request)
    return f"with the {pool.label} pool tight for it" if pool else "with room in every pool"


def _described(state: SchedulerState, request: Request) -> Subject:
    """With what tells one stall from another."""
    cause = f"{'aborted' if request.is_aborted else request.stage}, {_fit(state, request)}"
    return replace(subjects.request(request.name), text=f"{request.name}, {cause}", cause=cause)
