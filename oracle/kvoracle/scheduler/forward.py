"""A forward step's tokens and its attention.

- Each row is given its request's own tokens, and one slot for each in every group. A request
  that is on its way out may be given others, and its slots then hold the KV of those.
- A row may end in drafts. Those up to the first wrong one are accepted, and the rest leave junk.
- All rows write before any reads, since one may read a prefix that another fills in that step.
- Every position that attention reads holds its own tag.
- A step that runs late finds its tables as they were, or with other slots that hold the same.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvoracle import properties, subjects
from kvoracle.scheduler.groups import Group
from kvoracle.scheduler.memory import CLEAR, JUNK, positions_of
from kvoracle.scheduler.observed import Row, Slots
from kvoracle.scheduler.state import Request, SchedulerState
from kvoracle.scheduler.text import Text
from kvoracle.subjects import Subject

_MOST_ROWS = 16  # Of differences.


def judge_shape(state: SchedulerState, row: Row) -> None:
    if (mismatch := _mismatch(state, row)) is not None:
        span = replace(subjects.span(row.request, row.start, row.stop), cause="lengths")
        raise properties.InputWrong([(span, *mismatch)])


def _mismatch(state: SchedulerState, row: Row) -> tuple[str, object] | None:
    count = row.stop - row.start
    if row.start < 0 or count <= row.drafts:
        return "a position or more", "only drafts" if count > 0 else "none"
    if 0 < state.terms.context < row.stop:
        return f"at most the context of {state.terms.context}", row.stop
    for stop in row.other_stops:
        if stop != row.stop:
            return f"a length of {row.stop}", f"also {stop}"
    if len(row.tokens) != count:
        return f"{count} tokens", len(row.tokens)
    for slots, table in zip(row.writes, row.tables, strict=True):
        if len(slots) != count:
            return f"{count} slots", len(slots)
        if len(table) < row.stop:
            return f"a table of {row.stop} slots", "a shorter one"
    return None


def judge_tokens(row: Row, text: Text) -> int:
    """Returns how many of its drafts are accepted."""
    due, given = list(text.tokens(row.start, row.stop)), list(row.tokens)
    if due == given:
        return row.drafts
    wrong, sure = [i for i, token in enumerate(due) if token != given[i]], len(due) - row.drafts
    if wrong[0] >= sure:
        return wrong[0] - sure
    raise properties.InputWrong(
        (
            replace(subjects.position(row.request, row.start + i), cause="tokens"),
            f"token {due[i]}",
            f"token {given[i]}",
        )
        for i in wrong[:_MOST_ROWS]
        if i < sure
    )


def attend(state: SchedulerState, rows: Sequence[Row], requests: Sequence[Request]) -> None:
    for pool, indices in state.attention_in.items():
        shares = [
            (row.writes[index].tolist(), positions_of(row.request, row.start))
            for index in indices
            for row in rows
        ]
        state.memory.judge_writers(pool, shares)
    for row, request in zip(rows, requests, strict=True):
        tags = request.text.tags(row.start, request.computed)
        for group, slots in zip(state.attention, row.writes, strict=True):
            write(state, group, slots, tags)
    for row, request in zip(rows, requests, strict=True):
        for group, table in zip(state.attention, row.tables, strict=True):
            first = group.first_read(row.start)
            due = request.text.tags(first, request.computed)
            judge_reads(state, group, request, first, table[first : request.computed], due)


def judge_tables_kept(state: SchedulerState, row: Row, tables: Slots) -> None:
    for group, then, now in zip(state.attention, row.tables, tables, strict=True):
        used = slice(group.first_read(row.start), row.stop)
        if then[used].tobytes() == now[used].tobytes():
            continue
        held = (state.memory.read(group.pool, table[used]) for table in (then, now))
        for at in (np.flatnonzero(np.not_equal(*held)) + used.start).tolist():
            entry = subjects.position(row.request, at).reworded(
                f"the {group.pool.label} slot of {{}}", cause="table"
            )
            raise properties.StreamUnordered(
                [(entry, f"{then[at]} until its step has run", now[at])]
            )


def write(
    state: SchedulerState, group: Group, slots: NDArray[np.int64], tags: NDArray[np.int64]
) -> None:
    """The slots for which there are no tags get junk."""
    memory = state.memory.tags[group.pool]
    if len(slots) > len(tags):
        memory[slots[len(tags) :]] = JUNK
        slots = slots[: len(tags)]
    memory[slots] = tags + state.mark(group)


def judge_reads(
    state: SchedulerState,
    group: Group,
    request: Request,
    first: int,
    slots: NDArray[np.int64],
    due: NDArray[np.int64],
) -> None:
    """`slots` are for the positions from `first` on."""
    held = state.memory.read(group.pool, slots)
    if held.tobytes() == (due := due + state.mark(group)).tobytes():
        return
    raise properties.DataWrong(
        (
            slot_of(subjects.position(request.name, first + i), group, int(slots[i])),
            "its own KV",
            whose(state, group, int(held[i])),
        )
        for i in np.flatnonzero(held != due)[:_MOST_ROWS].tolist()
    )


def slot_of(reader: Subject, group: Group, slot: int) -> Subject:
    pool = group.pool
    return reader.reworded(
        f"{{}}, in {pool.label} slot {slot}",
        pool=pool.label,
        page=slot // pool.page_size,
        owners=(reader,),
        cause=group.kind,
    )


def whose(state: SchedulerState, group: Group, tag: int) -> str:
    if tag in (CLEAR, JUNK):
        return "nothing" if tag == CLEAR else "junk"
    for request in reversed(state.requests.values()):
        for at in np.flatnonzero(request.text.tags(0, request.furthest) == tag - state.mark(group)):
            return f"that of {request.name}[{at}]"
    return "other KV"
