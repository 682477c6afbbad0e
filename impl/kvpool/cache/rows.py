"""The table on the device that maps each request's positions to full slots, and its growth.

All indices are worked out on the host and go up in one pinned copy, so the number of device
operations does not depend on the size of the batch.
"""

import torch
from torch import Tensor

from kvpool.base import Allocator
from kvpool.cache.request import Request
from kvpool.hybrid import HybridAllocator
from kvpool.pages import join
from kvpool.transfer import HOST, upload


class Rows:
    """The methods that allocate raise `Request.allocated`. Room must have been made for them."""

    def __init__(self, allocator: Allocator, row_count: int, row_length: int) -> None:
        self._allocator = allocator
        self._device = allocator.device
        self._row_length = row_length
        # The extra cell holds -1, which is what an empty row has for a last slot.
        self._no_slot_cell = row_count * row_length
        self._cells = torch.zeros(self._no_slot_cell + 1, dtype=torch.int32, device=self._device)
        self._cells[-1:].fill_(-1)
        self.table = self._cells[:-1].view(row_count, row_length)

    def view(self, request: Request, start: int, end: int) -> Tensor:
        first_cell = request.row * self._row_length
        return self._cells[first_cell + start : first_cell + end]

    def write(self, request: Request, start: int, parts: list[Tensor]) -> None:
        if parts:
            slots = join(parts)
            self.view(request, start, start + slots.shape[0]).copy_(slots)

    def next_slots(self, batch: list[Request], token_count: int) -> Tensor:
        """Return the slots that follow each committed length, one row a request."""
        firsts = [request.row * self._row_length + request.committed for request in batch]
        cells = upload(firsts, self._device)
        if token_count > 1:
            cells = (cells.unsqueeze(1) + torch.arange(token_count, device=self._device)).view(-1)
        return self._cells.index_select(0, cells).long().view(len(batch), token_count)

    def gather(self, batch: list[Request], lengths: list[int]) -> Tensor:
        """Return the slots from each committed length up to that of `lengths`."""
        pairs = zip(batch, lengths, strict=True)
        return torch.cat([self.view(r, r.committed, length) for r, length in pairs]).long()

    def extend(self, batch: list[Request], lengths: list[int], peerless_count: int = 0) -> Tensor:
        """Grow each row to its length. The first `peerless_count` new slots get no peers."""
        before = [request.allocated for request in batch]
        counts = [length - start for start, length in zip(before, lengths, strict=True)]
        shifts, token_count = [], 0
        for request, count in zip(batch, counts, strict=True):
            shifts.append(request.row * self._row_length + request.allocated - token_count)
            token_count += count
        columns = before + lengths + self._last_cells(batch) + shifts + counts
        sent = upload(columns, self._device).view(5, len(batch))
        last_slots = self._cells.index_select(0, sent[2])
        arguments = sent[0], _on_host(before), sent[1], _on_host(lengths), last_slots, token_count
        if peerless_count:
            assert isinstance(self._allocator, HybridAllocator)
            slots = self._allocator.alloc_extend_swa_tail(*arguments, token_count - peerless_count)
        else:
            slots = self._allocator.alloc_extend(*arguments)
        assert slots is not None, "the allocator refused although room was made"
        if len(batch) == 1:
            self.write(batch[0], before[0], [slots])
        else:
            cells = sent[3].repeat_interleave(sent[4], output_size=token_count)
            cells.add_(torch.arange(token_count, device=self._device))
            self._cells.index_copy_(0, cells, slots.int())
        for request, length in zip(batch, lengths, strict=True):
            request.allocated = length
        return slots

    def append(self, batch: list[Request]) -> Tensor:
        """Grow each row, none of them empty, by one slot."""
        lengths = [request.allocated + 1 for request in batch]
        last_cells = self._last_cells(batch)
        columns = lengths + last_cells + [cell + 1 for cell in last_cells]
        sent = upload(columns, self._device).view(3, len(batch))
        last_slots = self._cells.index_select(0, sent[1])
        slots = self._allocator.alloc_decode(sent[0], _on_host(lengths), last_slots)
        assert slots is not None, "the allocator refused although room was made"
        self._cells.index_copy_(0, sent[2], slots.int())
        for request in batch:
            request.allocated += 1
        return slots

    def _last_cells(self, batch: list[Request]) -> list[int]:
        return [
            request.row * self._row_length + request.allocated - 1
            if request.allocated
            else self._no_slot_cell
            for request in batch
        ]


def _on_host(lengths: list[int]) -> Tensor:
    return torch.tensor(lengths, dtype=torch.int64, device=HOST)
