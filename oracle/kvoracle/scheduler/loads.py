"""KV that is loaded from elsewhere, outside the order of the forward steps.

- A load starts only into pages that no step in flight uses, even one of a request that has ended.
- Until it has landed its slots hold junk, nobody else writes them, and their pages are not free.
- What a failed load did not bring stays junk.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvoracle import properties, subjects
from kvoracle.scheduler.groups import Group
from kvoracle.scheduler.memory import JUNK
from kvoracle.scheduler.observed import Drafting, Load, Row
from kvoracle.scheduler.state import Request, SchedulerState

Numbers = NDArray[np.int64]


def note_rows(state: SchedulerState, rows: Sequence[Row]) -> None:
    """Notes the pages that a forward step uses."""
    state.users_by_step.append({})
    for row in rows:
        for group, table in zip(state.attention, row.tables, strict=True):
            used = table[group.first_read(row.start) : row.stop].tolist()
            _note(state, group, row.request, used)
        for recurrent, use in zip(state.recurrent, row.states, strict=True):
            _note(state, recurrent, row.request, [*use.reads, *(slot for _, slot in use.writes)])


def note_drafting(state: SchedulerState, passes: Sequence[Drafting]) -> None:
    for each in passes:
        for group, table in zip(state.draft_layers, each.tables, strict=True):
            _note(state, group, each.request, table[: each.stop].tolist())


def _note(state: SchedulerState, group: Group, request: str, slots: list[int]) -> None:
    pool, size = group.pool, group.pool.page_size
    state.users_by_step[-1].setdefault(pool, {}).update({slot // size: request for slot in slots})


def start(state: SchedulerState, request: Request, load: Load, steps_in_flight: int) -> None:
    longest = len(request.prompt) + request.options.new  # A retracted request may be sent anew.
    if not 0 <= load.start <= load.stop <= longest or any(
        len(table) < load.stop for table in (*load.tables, *load.draft_tables)
    ):
        span = replace(subjects.span(load.request, load.start, load.stop), cause="load")
        raise properties.InputWrong([(span, "a slot for each position of a load", "too few")])
    loader = subjects.span(load.request, load.start, load.stop).reworded("the load of {}")
    in_flight = list(state.users_by_step)[::-1][:steps_in_flight]
    for group, slots, _, _ in _parts(state, request, load):
        pool = group.pool
        state.memory.judge_writers(pool, [(slots.tolist(), lambda index: loader)])
        for page in np.unique(slots // pool.page_size).tolist():
            for user in (users[pool][page] for users in in_flight if page in users.get(pool, ())):
                subject = replace(subjects.page(pool.label, page, loader), cause="load")
                both = f"{loader}, and {user} in a step in flight"
                raise properties.PageOwnedTwice([(subject, "one user", both)])
        state.memory.tags[pool][slots] = JUNK
        state.memory.loading[pool] |= dict.fromkeys(slots.tolist(), request.name)


def land(state: SchedulerState, request: Request, load: Load, stop: int) -> None:
    """The positions up to `stop` have arrived."""
    for group, slots, positions, tags in _parts(state, request, load):
        arrived = positions < stop
        state.memory.tags[group.pool][slots[arrived]] = tags[arrived] + state.mark(group)
        for slot in slots.tolist():
            del state.memory.loading[group.pool][slot]


def _parts(
    state: SchedulerState, request: Request, load: Load
) -> Iterator[tuple[Group, Numbers, Numbers, Numbers]]:
    """For each group: the slots that are loaded, their positions, and their tags."""
    span, tags = np.arange(load.start, load.stop), request.text.tags(0, load.stop + 1)
    for groups, tables, ahead in (
        (state.attention, load.tables, 0),
        (state.draft_layers, load.draft_tables, 1),
    ):
        for group, table in zip(groups, tables, strict=True):
            wanted = span[table[span] >= group.pool.page_size]
            yield group, table[wanted], wanted, tags[wanted + ahead]
    for recurrent, slots in zip(state.recurrent, load.states, strict=True):
        last = np.full(len(slots), load.stop - 1)
        yield recurrent, np.array(slots, np.int64), last, tags[last]
