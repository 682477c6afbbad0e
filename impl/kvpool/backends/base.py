"""The device's share of each operation. The host has already done the bookkeeping."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kvpool.peers import PeerTable
from kvpool.plans import DecodePlan, ExtendPlan
from kvpool.ring import PageRing


class Backend(ABC):
    """Serves one pool, or a hybrid's two and its mapping. All back ends give the same slots.

    A ring holds the first slot of each free page. `start` and `swa_start` are where an allocation's
    pages lie in the two rings, and `end` and `swa_end` where a free's are to go.
    """

    def __init__(
        self,
        page_size: int,
        ring: PageRing,
        swa_ring: PageRing | None = None,
        peers: PeerTable | None = None,
    ) -> None:
        self._page_size = page_size
        self._ring = ring
        self._device = ring.buffer.device
        self._offsets = torch.arange(page_size, device=self._device)
        self._hybrid = peers is not None
        if swa_ring is not None and peers is not None:
            self._swa_ring, self._peers, self._mapping = swa_ring, peers, peers.entries

    @abstractmethod
    def fill(self, start: int, swa_start: int, slot_count: int, peerless_count: int = 0) -> Tensor:
        """Return the first slots of new pages, with peers for all but that many."""

    @abstractmethod
    def extend(self, start: int, swa_start: int, plan: ExtendPlan) -> Tensor: ...

    @abstractmethod
    def decode(self, start: int, swa_start: int, plan: DecodePlan) -> Tensor: ...

    @abstractmethod
    def release(
        self, runs: list[Tensor], page_count: int, end: int | None, swa_end: int | None
    ) -> None:
        """Queue the pages of `runs`, and queue and unmap their peers. None leaves a side alone."""

    def warm_up(self) -> None:  # noqa: B027
        """Do now whatever would make a first call slow."""
