"""A row's watermarks, and what a command may change in it."""

from kvoracle import properties
from kvoracle.cache import commands as c
from kvoracle.cache.snapshot import Row
from kvoracle.cache.state import CacheState
from kvoracle.commands import Command
from kvoracle.geometry import Variant


def judge_row(state: CacheState, command: Command, name: str, row: Row, committed: int) -> None:
    """For a request that the command names. `committed` is how far it should now be."""
    request, size = state.requests[name], state.page_size
    old, allocated = request.row, len(row.slots)
    may_rise = isinstance(command, c.Admit | c.Readmit | c.Checkpoint)
    may_fall = isinstance(command, c.Preallocate)  # It cuts its match back to the tail's start.
    lowest, highest = 0 if may_fall else old.protected, committed if may_rise else old.protected
    most = state.geometry.pages_for(committed) * size if isinstance(command, c.Trim) else allocated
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
            raise properties.RowWatermarks([(f"{what} length of {name}", expected, value)])

    # Where the protected prefix moves, slots change hands. Elsewhere they stay.
    swapped = range(row.protected, allocated) if may_fall else range(old.protected, row.protected)
    _judge_entries(state, name, row, swapped)


def judge_untouched(state: CacheState, name: str, row: Row) -> None:
    old = state.requests[name].row
    before, after = (len(old.slots), *old[1:]), (len(row.slots), *row[1:])
    if before != after:
        lengths = zip(("allocated", *Row._fields[1:]), before, after, strict=True)
        raise properties.RowChanged(
            (f"{k} length of {name}", a, b) for k, a, b in lengths if a != b
        )
    _judge_entries(state, name, row, range(0))


def _judge_entries(state: CacheState, name: str, row: Row, swapped: range) -> None:
    old = state.requests[name].row
    if row.slots[: len(old.slots)] == old.slots:
        return
    stale = state.peerless(row) if state.geometry.variant is Variant.PURE_SWA else range(0)
    if changed := [
        (f"{name}[{position}]", before, now)
        for position, (before, now) in enumerate(zip(old.slots, row.slots, strict=False))
        if before != now and position not in swapped and position not in stale
    ]:
        raise properties.RowChanged(changed)
