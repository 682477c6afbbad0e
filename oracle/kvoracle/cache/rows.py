"""Request rows.

- The cache has a row for each running request, and for no other.
- protected <= committed <= allocated. The protected length and the floor are whole pages.
- A floor never falls.
- A slot in a row changes only where the protected length has moved past it.
- A row that the command does not name stays as it is, and so does every row in a refusal.
"""

from kvoracle import properties, subjects
from kvoracle.cache.effect import Effect, Protected, RowChange
from kvoracle.cache.snapshot import CacheSnapshot, Row
from kvoracle.cache.state import CacheState
from kvoracle.geometry import Variant


def judge_rows(state: CacheState, effect: Effect, after: CacheSnapshot) -> None:
    if after.rows.keys() != state.requests.keys():
        raise properties.RowChanged([("requests", sorted(state.requests), sorted(after.rows))])
    try:
        for name in state.requests:
            if name in effect.rows:
                _judge_changed(state, name, after.rows[name], effect.rows[name])
            elif after.rows[name] is not state.requests[name].row:
                _judge_untouched(state, name, after.rows[name])
    except properties.RowChanged as change:
        if effect.refused:
            raise properties.RefusalChangedState(change.differences) from None
        raise


def _judge_changed(state: CacheState, name: str, row: Row, change: RowChange) -> None:
    request, size, committed = state.requests[name], state.page_size, change.committed
    old, allocated = request.row, len(row.slots)
    may_fall = change.protected is Protected.MAY_MOVE
    lowest = 0 if may_fall else old.protected
    highest = committed if may_fall or change.protected is Protected.MAY_RISE else old.protected
    most = allocated if change.most_slots is None else change.most_slots
    needed = max(committed, request.drafted)
    for what, value, holds, expected in (
        ("committed", row.committed, row.committed == committed, committed),
        ("allocated", allocated, allocated >= needed, f"at least {needed}"),
        ("allocated", allocated, allocated <= most, f"at most {most}"),
        ("protected", row.protected, row.protected % size == 0, "whole pages"),
        ("protected", row.protected, row.protected <= committed, f"at most {committed}"),
        ("protected", row.protected, lowest <= row.protected <= highest, f"{lowest} to {highest}"),
        ("floor", row.floor, row.floor % size == 0, "whole pages"),
        ("floor", row.floor, row.floor >= old.floor, f"at least {old.floor}"),
    ):
        if not holds:
            raise properties.RowWatermarks([(subjects.watermark(name, what), expected, value)])
    swapped = range(min(old.protected, row.protected), allocated if may_fall else row.protected)
    _judge_slots(state, name, row, swapped)


def _judge_untouched(state: CacheState, name: str, row: Row) -> None:
    old = state.requests[name].row
    before, after = (len(old.slots), *old[1:]), (len(row.slots), *row[1:])
    if before != after:
        lengths = zip(("allocated", *Row._fields[1:]), before, after, strict=True)
        raise properties.RowChanged(
            (subjects.watermark(name, what), a, b) for what, a, b in lengths if a != b
        )
    _judge_slots(state, name, row, range(0))


def _judge_slots(state: CacheState, name: str, row: Row, swapped: range) -> None:
    old = state.requests[name].row
    parts = slice(min(swapped.start, len(old.slots))), slice(swapped.stop, len(old.slots))
    if all(row.slots[part] == old.slots[part] for part in parts):
        return
    stale = state.peerless(row) if state.geometry.variant is Variant.PURE_SWA else range(0)
    if changed := [
        (subjects.position(name, position), before, now)
        for position, (before, now) in enumerate(zip(old.slots, row.slots, strict=False))
        if before != now and position not in swapped and position not in stale
    ]:
        raise properties.RowChanged(changed)
