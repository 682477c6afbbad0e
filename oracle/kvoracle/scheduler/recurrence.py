"""A forward step's recurrent state.

- A row starts from the state after exactly the tokens before it.
- All rows read before any writes.
- A state that follows a rejected draft is junk.
"""

from collections.abc import Sequence
from dataclasses import replace

from kvoracle import properties, subjects
from kvoracle.scheduler.forward import slot_of, whose
from kvoracle.scheduler.memory import CLEAR, JUNK, Share
from kvoracle.scheduler.observed import Row
from kvoracle.scheduler.state import Request, SchedulerState


def recur(state: SchedulerState, rows: Sequence[Row], requests: Sequence[Request]) -> None:
    for row, request in zip(rows, requests, strict=True):
        _judge_reads(state, row, request)
    for pool in dict.fromkeys(group.pool for group in state.recurrent):
        shares = [
            _share(row, use.writes)
            for row in rows
            for group, use in zip(state.recurrent, row.states, strict=True)
            if group.pool == pool
        ]
        state.memory.judge_writers(pool, shares)
    for row, request in zip(rows, requests, strict=True):
        request.state_pages.clear()
        for group, use in zip(state.recurrent, row.states, strict=True):
            memory, mark = state.memory.tags[group.pool], state.mark(group)
            for length, slot in use.writes:
                if not row.start < length <= row.stop:
                    span = replace(subjects.span(row.request, row.start, row.stop), cause="states")
                    raise properties.InputWrong([(span, "a state of its own", f"that of {length}")])
                is_accepted = length <= request.computed
                memory[slot] = request.text.tag(length) + mark if is_accepted else JUNK
            # Further slots for the same state are copies, which the engine may give away.
            for slot in [slot for length, slot in use.writes if length == request.computed][:1]:
                request.state_pages.append((group.pool, slot // group.pool.page_size))


def _judge_reads(state: SchedulerState, row: Row, request: Request) -> None:
    for group, use in zip(state.recurrent, row.states, strict=True):
        reader = f"the state before {row.request}[{row.start}]"
        due = request.text.tag(row.start) + state.mark(group) if row.start else CLEAR
        if row.start and not use.reads:
            subject = subjects.Subject(reader, request=row.request, cause="states")
            raise properties.InputWrong([(subject, "a slot", "none")])
        for slot, held in zip(use.reads, state.memory.read(group.pool, use.reads), strict=True):
            if held != due:
                subject = replace(subjects.position(row.request, row.start), text=reader)
                actual = whose(state, group, int(held)).replace("that of", "the one after")
                raise properties.DataWrong([(slot_of(subject, group, slot), "its own", actual)])


def _share(row: Row, writes: Sequence[tuple[int, int]]) -> Share:
    slots = [slot for _, slot in writes]
    return slots, lambda index: subjects.position(row.request, writes[index][0] - 1)
