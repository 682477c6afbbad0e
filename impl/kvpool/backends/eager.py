"""The back end of plain torch operations. Each costs microseconds, so it uses as few as it can."""

import torch
from torch import Tensor

from kvpool.backends.base import Backend
from kvpool.pages import page_heads
from kvpool.plans import DecodePlan, ExtendPlan
from kvpool.ring import PageRing
from kvpool.transfer import upload


class TorchBackend(Backend):
    def fill(self, start: int, swa_start: int, slot_count: int, peerless_count: int = 0) -> Tensor:
        ring = self._ring
        if self._page_size > 1:
            slots = self._leading_slots(ring, start, slot_count)
        elif start + slot_count <= ring.capacity:
            slots = ring.buffer.narrow_copy(0, start, slot_count)
        else:
            slots = ring.read(start, slot_count)  # A copy, since it wraps.
        if not self._hybrid:
            return slots
        paired = slots
        if peerless_count:
            # A peer leaked by a full-only free must not come back as one of these slots'.
            self._peers.clear_pages_at(page_heads([slots[:peerless_count]], self._page_size))
            paired = slots[peerless_count:]
        peers = self._leading_slots(self._swa_ring, swa_start, slot_count - peerless_count)
        self._mapping.scatter_(0, paired, peers)
        return slots

    def extend(self, start: int, swa_start: int, plan: ExtendPlan) -> Tensor:
        if plan.is_gapless:
            return self.fill(start, swa_start, plan.token_count)
        picks = None if len(plan.spans) == 1 else self._pick_tokens(plan)
        slots = self._extend_in(self._ring, start, plan.last_loc, plan, picks)
        if self._hybrid:
            last_peers = plan.last_loc
            if plan.reads_last_loc:
                last_peers = self._mapping.take(last_peers.long())
            peers = self._extend_in(self._swa_ring, swa_start, last_peers, plan, picks)
            self._mapping.scatter_(0, slots, peers)
        return slots

    def decode(self, start: int, swa_start: int, plan: DecodePlan) -> Tensor:
        page_count, last_loc = plan.page_count, plan.last_loc.long()
        if self._page_size == 1:
            return self.fill(start, swa_start, page_count)
        openers = upload(plan.openers, self._device) if page_count else None
        slots = last_loc.add(1)
        if openers is not None:
            slots.scatter_(0, openers, self._ring.read(start, page_count))
        if self._hybrid:
            peers = self._mapping.take(last_loc).add_(1)
            if openers is not None:
                peers.scatter_(0, openers, self._swa_ring.read(swa_start, page_count))
            self._mapping.scatter_(0, slots, peers)
        return slots

    def release(
        self, runs: list[Tensor], page_count: int, end: int | None, swa_end: int | None
    ) -> None:
        heads = page_heads(runs, self._page_size)
        if end is not None:
            self._ring.write(end, page_count, heads)
        if swa_end is not None:
            heads = heads.long()
            self._swa_ring.write(swa_end, page_count, self._mapping.index_select(0, heads))
            self._peers.clear_pages_at(heads)

    def _leading_slots(self, ring: PageRing, start: int, slot_count: int) -> Tensor:
        """At page size 1 this may be a view of the ring."""
        page_size = self._page_size
        if page_size == 1:
            return ring.read(start, slot_count)
        slots = ring.read_column(start, -(-slot_count // page_size)).add(self._offsets).view(-1)
        return slots[:slot_count] if slot_count % page_size else slots

    def _extend_in(
        self, ring: PageRing, start: int, last_loc: Tensor, plan: ExtendPlan, picks: Tensor | None
    ) -> Tensor:
        heads = ring.read(start, plan.page_count)
        if picks is None:  # One request, from the middle of a page.
            filled = plan.spans[0][0] % self._page_size
            heads = torch.cat((last_loc - (filled - 1), heads))
            return (
                heads.unsqueeze(1).add(self._offsets).view(-1)[filled : filled + plan.token_count]
            )
        if plan.reads_last_loc:
            heads = torch.cat((heads, last_loc))
        return heads.unsqueeze(1).add(self._offsets).view(-1).index_select(0, picks)

    def _pick_tokens(self, plan: ExtendPlan) -> Tensor:
        """Return each token's index among the new pages' slots and then those from each last slot.

        A request is at most two stretches of those, so the upload grows with the batch alone.
        """
        page_size = self._page_size
        shifts, lengths = [], []
        token = new_slot = 0
        for request, (prefix_len, seq_len) in enumerate(plan.spans):
            in_last_page = min(-prefix_len % page_size, seq_len - prefix_len)
            if in_last_page:
                shifts.append((plan.page_count + request) * page_size + 1 - token)
                lengths.append(in_last_page)
                token += in_last_page
            if in_new_pages := seq_len - prefix_len - in_last_page:
                shifts.append(new_slot - token)
                lengths.append(in_new_pages)
                token += in_new_pages
                new_slot += in_new_pages + -in_new_pages % page_size
        table = upload(shifts + lengths, self._device)
        picks = table[: len(shifts)].repeat_interleave(table[len(shifts) :], output_size=token)
        return picks.add_(torch.arange(token, device=self._device))
