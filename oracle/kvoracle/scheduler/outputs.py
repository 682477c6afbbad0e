"""What a client receives.

- The tokens are those of the right answer, in order, and stop at its end.
- An extra that was asked for comes for each token, by the end.
- A request ends once, and nothing follows that.
- It ends for the true reason. It is cut short only where a pool is tight for it, and refused for
  lack of room only where it is tight for all open requests and sessions together.
"""

from collections.abc import Iterator
from dataclasses import replace

from kvoracle import Violation, properties, subjects
from kvoracle.scheduler.commands import Extra
from kvoracle.scheduler.observed import Ending, Output
from kvoracle.scheduler.state import Request, SchedulerState


def judge_output(state: SchedulerState, request: Request, output: Output) -> Iterator[Violation]:
    """Yields waste, and raises the rest."""
    subject, ending = subjects.request(request.name), output.ending
    if request.ending is not None:
        more = f"{ending} again" if ending else "more tokens"
        subject = replace(subject, cause=f"{request.ending}, then {ending or 'tokens'}")
        raise properties.OutputAfterEnd([(subject, f"nothing, as it {_past(request)}", more)])
    if ending is Ending.ABORTED and not request.is_aborted:
        subject = replace(subject, cause="aborted unasked")
        raise properties.OutputWrong([(subject, "no abort, as no client asked for one", ending)])
    if ending is Ending.FAILED and not request.load_has_failed:
        subject = replace(subject, cause="failed for no reason")
        raise properties.OutputWrong([(subject, "no failure, as no load of its failed", ending)])
    if ending is Ending.NO_ROOM:
        present = {*state.open, *dict(state.iteration.ended)}
        kept = state.session_lengths
        if not state.tight_pool(*map(state.requests.__getitem__, present), kept=kept):
            yield properties.RefusalNeedless([(subject, "served", ending)])
    if ending in (Ending.ABORTED, Ending.NO_ROOM, Ending.SHED, Ending.FAILED):
        return  # A client has no use for the tokens that come with such an end.

    answer, count = request.answer, request.delivered + len(output.tokens)
    due = list(answer[request.delivered : count])
    if list(output.tokens) != due:
        what = subject.reworded(
            f"the answer to {{}}, from token {request.delivered + 1}", cause="tokens"
        )
        raise properties.OutputWrong([(what, due or "its end", list(output.tokens))])
    extras = [*request.extras, *output.extras]
    is_due = ending is not None and count > 0 and request.options.extra is not Extra.NONE
    if is_due and extras != list(answer[:count]):
        what = subject.reworded(f"the {request.options.extra} of {{}}", cause=request.options.extra)
        raise properties.OutputWrong([(what, f"those of {list(answer[:count])}", extras)])
    has_stopped = count > 0 and answer[count - 1] == request.stop_token
    is_cut_short = ending is Ending.LENGTH and count != request.options.new
    # Where the front end has a context, it has promised room for all that it lets through.
    may_cut = is_cut_short and not state.terms.context and state.tight_pool(request)
    if (ending is Ending.STOP and not has_stopped) or (
        is_cut_short and (has_stopped or not may_cut)
    ):
        right = Ending.STOP if request.stop_token in list(answer) else Ending.LENGTH
        subject = replace(subject, cause=f"{ending} too soon")
        row = subject, f"{right} at token {len(answer)}", f"{ending} at token {count}"
        raise properties.OutputWrong([row])


def _past(request: Request) -> str:
    has_ended_itself = request.ending in (Ending.LENGTH, Ending.STOP)
    return f"{'has' if has_ended_itself else 'was'} {request.ending}"
