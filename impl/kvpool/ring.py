"""A queue of page numbers in one device buffer, updated in place."""

import torch
from torch import Tensor

from kvpool.pages import join


class PageRing:
    """`count` pages from `head` on, wrapping around. Both numbers live on the host."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.buffer = torch.zeros(capacity, dtype=torch.int64, device=device)
        self.capacity = capacity
        self.head = 0
        self.count = 0

    def front(self, page_count: int) -> list[Tensor]:
        """Return the first `page_count` entries as one view, or as two where they wrap."""
        end = self.head + page_count
        if end <= self.capacity:
            return [self.buffer[self.head : end]]
        return [self.buffer[self.head :], self.buffer[: end - self.capacity]]

    def pop(self, page_count: int) -> Tensor:
        """Remove pages from the front. The result may be a view, good until the next write."""
        pages = join(self.front(page_count))
        self.head = (self.head + page_count) % self.capacity
        self.count -= page_count
        return pages

    def write(self, position: int, pages: Tensor) -> int:
        """Copy `pages` to `position` entries past the head. Return how many; `count` stays."""
        page_count = pages.shape[0]
        if position + page_count > self.capacity:
            self._grow(position, position + page_count)
        start = (self.head + position) % self.capacity
        room = self.capacity - start
        if page_count <= room:
            self.buffer[start : start + page_count].copy_(pages)
        else:
            self.buffer[start:].copy_(pages[:room])
            self.buffer[: page_count - room].copy_(pages[room:])
        return page_count

    def _grow(self, used: int, capacity: int) -> None:
        # Only an unchecked double free gets here. Overwriting would hide it behind a leak.
        self.buffer = torch.cat([*self.front(used), self.buffer.new_zeros(capacity - used)])
        self.capacity = capacity
        self.head = 0
