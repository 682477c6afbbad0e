"""The allocator of a single pool."""

from typing import Self

import torch
from torch import Tensor

from kvpool.arguments import as_whole_pages
from kvpool.base import Allocator
from kvpool.contracts import PAGE_HELD, CheckLevel
from kvpool.debug import compare_pages
from kvpool.ledger import Ledger
from kvpool.pages import join, page_heads, pages_of, slots_of, spread_over_slots
from kvpool.plans import Plan


class PoolAllocator(Allocator):
    """Hands out pages 1 to size / page_size. With no SWA side, `free_full` is `free`."""

    def __init__(
        self,
        size: int,
        page_size: int = 1,
        device: str | torch.device = "cpu",
        *,
        check_level: CheckLevel | None = None,
        debug: bool = False,
    ) -> None:
        self._attach(Ledger({"size": size}, page_size, device, check_level, debug), 0)

    @classmethod
    def _inside(cls, ledger: Ledger, index: int) -> Self:
        """Return one pool of a larger allocator, sharing its group, settle and contracts."""
        pool = cls.__new__(cls)
        pool._attach(ledger, index)
        return pool

    def _attach(self, ledger: Ledger, index: int) -> None:
        Allocator.__init__(self, ledger)
        self.size = ledger.sizes[index]
        self._free_list = ledger.free_lists[index]

    def available_size(self) -> int:
        return self._ledger.exact_slot_count(self._free_list)

    def list_free_pages(self) -> list[int]:
        """Return every free page, for inspection. It reads the device, but does not settle."""
        return self._free_list.page_ids()

    def alloc(self, n: int) -> Tensor | None:
        page_count = as_whole_pages("n", n, self.page_size) // self.page_size
        if not self._ledger.can_supply((self._free_list, page_count)):
            return None
        return slots_of(self._free_list.take(page_count), self._ledger.offsets, self.page_size)

    def clear(self) -> None:
        self._free_list.reset()
        self._ledger.close_group()

    def _allocate(self, plan: Plan, last_loc: Tensor) -> Tensor | None:
        if not self._ledger.can_supply((self._free_list, plan.page_count)):
            return None
        return plan.place(self._free_list.take(plan.page_count), last_loc)

    def _release_runs(self, runs: list[Tensor], *, full: bool, swa: bool) -> None:
        page_size = self.page_size
        pages = pages_of(page_heads(runs, page_size), page_size)
        if (holdings := self._free_list.holdings) is not None:
            held = holdings.may_free_once(pages)
            self.contracts.check(PAGE_HELD, spread_over_slots(held, runs, page_size))
        if self._ledger.debug:
            compare_pages("a free by length", pages, pages_of(join(runs), page_size))
        self._free_list.release(pages)

    def _release_set(self, x: Tensor, *, full: bool, swa: bool) -> None:
        pages = pages_of(x, self.page_size)
        if (holdings := self._free_list.holdings) is not None:
            self.contracts.check(PAGE_HELD, holdings.may_free_in_set(pages))
        self._free_list.release_set(pages)
        self._ledger.send_counts()
