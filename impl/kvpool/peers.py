"""The mapping from full slots to their SWA peers."""

import torch
from torch import Tensor

from kvpool.arguments import check_indices
from kvpool.pages import pages_of


def translate(mapping: Tensor, x: Tensor, device: torch.device) -> Tensor:
    """Look up slots of any shape. Slot -1, "no previous slot", reads the last entry."""
    if not check_indices("x", x, device).ndim:
        raise ValueError("x must have at least 1 dimension, not 0")
    return mapping.take(x.long())


class PeerTable:
    """`entries` is read by attention kernels, so it is only ever written in place."""

    def __init__(self, size: int, page_size: int, device: torch.device) -> None:
        self.entries = torch.zeros(size + page_size + 1, dtype=torch.int64, device=device)
        self.entries[-1:].fill_(-1)
        self._page_size = page_size
        self._rows = self.entries[:-1].view(-1, page_size)
        # Row n is the page_size entries from slot n on. Filling is quicker in one dimension.
        self._by_head = self.entries if page_size == 1 else self.entries.unfold(0, page_size, 1)

    def reset(self) -> None:
        self._rows.fill_(0)

    def clear_pages(self, pages: Tensor) -> None:
        self._rows.index_fill_(0, pages, 0)

    def clear_pages_at(self, heads: Tensor) -> None:
        """As `clear_pages`, given each page's first slot."""
        self._by_head.index_fill_(0, heads, 0)

    def rows(self, pages: Tensor) -> Tensor:
        """Return a copy of the entries of `pages`, one row a page."""
        return self._rows.index_select(0, pages)

    def unpaired(self, pages: Tensor) -> Tensor:
        """True where every entry of a page is 0."""
        return self.rows(pages).amax(1) == 0

    def peer_pages(self, pages: Tensor) -> Tensor:
        """Return the lowest SWA page behind each of `pages`, then the highest; 0 for none.

        Even an offset pairing gives a full page no more than two, and keeping just those spares
        the free list from sorting page_size entries for each slot named.
        """
        rows = self.rows(pages)
        highest = rows.amax(1)
        lowest = torch.where(rows > 0, rows, highest.unsqueeze(1)).amin(1)
        return pages_of(torch.cat((lowest, highest)), self._page_size)
