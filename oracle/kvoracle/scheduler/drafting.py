"""The drafter, which runs after a forward step.

- A draft layer's slot depends on its position's token and on the next. It has a slot for each
  position that it writes, which may be ahead of the request: those get junk.
- It reads every position of the request.
- How many of its drafts are right follows from the request.
"""

from collections.abc import Sequence
from dataclasses import replace

from kvoracle import properties, subjects
from kvoracle.scheduler.commands import Drafts
from kvoracle.scheduler.forward import judge_reads, write
from kvoracle.scheduler.memory import positions_of
from kvoracle.scheduler.observed import Drafting
from kvoracle.scheduler.state import Request, SchedulerState

_WRONG_TOKEN = 99  # No answer has it.


def run_draft_layers(
    state: SchedulerState, passes: Sequence[Drafting], requests: Sequence[Request]
) -> None:
    starts = [request.starts[state.forward_count - 1] for request in requests]
    for index, group in enumerate(state.draft_layers):
        shares, written = [], []
        for each, request, start in zip(passes, requests, starts, strict=True):
            if len(table := each.tables[index]) < (stop := max(each.stop, request.computed)):
                span = replace(subjects.span(request.name, start, stop), cause="draft slots")
                raise properties.InputWrong([(span, f"a table of {stop} slots", "a shorter one")])
            written.append(table[start:stop])
            shares.append((written[-1].tolist(), positions_of(request.name, start)))
        state.memory.judge_writers(group.pool, shares)
        for slots, request, start in zip(written, requests, starts, strict=True):
            write(state, group, slots, request.text.tags(start + 1, request.computed + 1))
        for each, request in zip(passes, requests, strict=True):
            if request.has_other_tokens:  # Its last slot before them was for another next token.
                continue
            slots, due = each.tables[index], request.text.tags(1, request.computed + 1)
            judge_reads(state, group, request, 0, slots[: request.computed], due)


def drafts_for(request: Request, count: int) -> list[int]:
    """They follow the token that the step has sampled."""
    right = {Drafts.RIGHT: count, Drafts.WRONG: 0}.get(request.options.drafts)
    if right is None:
        right = (request.text.tag(request.computed) >> 16) % (count + 1)
    first = request.computed + 1
    return [*request.text.tokens(first, first + right), *[_WRONG_TOKEN] * (count - right)]
