"""The device's memory: the tag in each slot, and who may write there.

- No slot that is written is padding, or outside its pool.
- No slot has two writers in one pass, and none is written while a load is on its way there.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvoracle import properties, subjects
from kvoracle.scheduler.groups import Group, Pool
from kvoracle.subjects import Subject

CLEAR, JUNK = 0, -1  # Every tag of a text is above these.

# Slots, and who writes the one at an index. Nobody is named until something is wrong.
Share = tuple[Sequence[int], Callable[[int], Subject]]


class Memory:
    def __init__(self, groups: Sequence[Group]) -> None:
        pools = dict.fromkeys(group.pool for group in groups)
        # Both ends of each array are slots that nobody may write, so a stray read finds them clear.
        self.tags = {p: np.zeros(p.page_size + p.slot_count + 1, np.int64) for p in pools}
        self.loading: dict[Pool, dict[int, str]] = {pool: {} for pool in pools}  # Slot to request.

    def read(self, pool: Pool, slots: NDArray[np.int64] | Sequence[int]) -> NDArray[np.int64]:
        return self.tags[pool].take(slots, mode="clip")

    def wipe(self) -> None:
        for tags in self.tags.values():
            tags[:] = CLEAR

    def copy(self, pool: Pool, sources: Sequence[int], targets: Sequence[int]) -> None:
        """All are read before any is written."""
        self.judge_writers(pool, [(targets, lambda index: Subject("a copy"))])
        self.tags[pool][targets] = self.read(pool, sources)

    def restore(self, pool: Pool, slots: Sequence[int], contents: NDArray[np.int64]) -> None:
        self.judge_writers(pool, [(slots, lambda index: Subject("a copy from the host"))])
        self.tags[pool][slots] = contents

    def clear(self, pool: Pool, slots: Sequence[int]) -> None:
        """An engine may clear the pages that it has just given to a load, before that starts."""
        self.judge_writers(pool, [(list(set(slots)), lambda index: Subject("a clearing"))])
        self.tags[pool][slots] = CLEAR

    def judge_writers(self, pool: Pool, shares: Sequence[Share]) -> None:
        slots = [slot for written, _ in shares for slot in written]
        if not slots:
            return
        usable, loading = range(pool.page_size, len(self.tags[pool]) - 1), self.loading[pool]
        is_usable = min(slots) in usable and max(slots) in usable
        if is_usable and len(set(slots)) == len(slots) and loading.keys().isdisjoint(slots):
            return
        writers = {slot: Subject(f"the load of {name}") for slot, name in loading.items()}
        for slot, writer in _by_slot(shares):
            page = subjects.page(pool.label, slot // pool.page_size, writer)
            if slot not in usable:
                raise properties.PageInvalid([(page, "not in use", f"written by {writer}")])
            if slot in writers:
                both = f"{writers[slot]} and {writer}"
                raise properties.PageOwnedTwice([(page, f"one writer of slot {slot}", both)])
            writers[slot] = writer


def positions_of(request: str, start: int) -> Callable[[int], Subject]:
    return lambda index: subjects.position(request, start + index)


def _by_slot(shares: Sequence[Share]) -> Iterable[tuple[int, Subject]]:
    return ((slot, who(index)) for slots, who in shares for index, slot in enumerate(slots))
