"""Who has each page of one pool.

- Page 0 is padding. Every other page is free, held, or pending in the open group.
- Only a free page may be handed out, and any free page will do.
- The target's free list has each free page once, in any order, and no other page.
"""

from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from kvoracle import properties, subjects

PADDING = 0  # Page 0 alone: never handed out and never free.
FREE = 1
HELD = 2
PENDING = 3  # Freed inside the open group, and not yet available.
PENDING_REPEATABLE = 4  # The same, by set-shaped frees only, so another of those may name it.

STATE_NAMES = ("padding", "free", "held", "pending", "pending")
SHORT_FREE_LIST = 1024  # Up to this length, plain lists are quicker to compare than arrays.
_IS_FREE = bytes(state == FREE for state in range(256))


class Pool:
    def __init__(self, label: str, page_count: int) -> None:
        self.label = label
        self.state = bytearray([PADDING] + [FREE] * page_count)  # By page.

    def free_pages(self) -> list[int]:
        return list(compress(range(len(self.state)), self.state.translate(_IS_FREE)))

    def free_count(self) -> int:
        return self.state.count(FREE)

    def pending_count(self) -> int:
        return self.state.count(PENDING) + self.state.count(PENDING_REPEATABLE)

    def take(self, page: int) -> None:
        """Adopt the target's choice of a page."""
        self.judge_choice(page)
        self.state[page] = HELD

    def judge_choice(self, page: int) -> None:
        if not 0 < page < len(self.state):
            raise properties.PageInvalid([self._row(page, "handed out")])
        if self.state[page] != FREE:
            raise properties.PageOwnedTwice([self._row(page, "handed out")])

    def put(self, pages: Iterable[int], new_state: int) -> None:
        for page in pages:
            self.state[page] = new_state

    def put_all(self, old_state: int, new_state: int) -> None:
        self.state = self.state.replace(bytes([old_state]), bytes([new_state]))

    def trust(self, free_list: Sequence[int]) -> None:
        """Those pages are free, and the others held."""
        state = np.full(len(self.state), HELD, np.uint8)
        state.put(free_list, FREE, mode="clip")
        state[0] = PADDING
        self.state = bytearray(state)

    def end_group(self) -> None:
        self.put_all(PENDING, FREE)
        self.put_all(PENDING_REPEATABLE, FREE)

    def fault_in(self, free_list: Sequence[int]) -> properties.Violation | None:
        """None for the same free pages, in any order, each of them once."""
        if len(self.state) <= SHORT_FREE_LIST and sorted(free_list) == self.free_pages():
            return None
        listed, state = np.asarray(free_list, np.int64), np.frombuffer(bytes(self.state), np.uint8)
        is_known = (listed > 0) & (listed < len(state))
        times = np.bincount(listed if is_known.all() else listed[is_known], minlength=len(state))
        is_listed = times > 0
        for violation, pages, actual in (
            (properties.PageInvalid, np.unique(listed[~is_known]), "free"),
            (properties.PageFreeTwice, np.flatnonzero(times > 1), "free more than once"),
            (properties.PageFreedWhileHeld, np.flatnonzero(is_listed & (state == HELD)), "free"),
            (properties.PageFreedEarly, np.flatnonzero(is_listed & (state >= PENDING)), "free"),
            (
                properties.PageLeaked,
                np.flatnonzero(~is_listed & (state == FREE)),
                "not on the free list",
            ),
        ):
            if len(pages):
                named = pages[: properties.MOST_DIFFERENCES].tolist()
                return violation(self._row(page, actual) for page in named)
        return None

    def _row(self, page: int, actual: str) -> tuple[subjects.Subject, str, str]:
        expected = STATE_NAMES[self.state[page]] if 0 <= page < len(self.state) else "no such page"
        return subjects.page(self.label, page), expected, actual
