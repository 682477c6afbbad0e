"""Where the tokens of an allocation go, worked out on the host from the `_cpu` lengths.

Making a plan checks the arguments and touches no device, so a refusal costs no kernel. A hybrid
applies one plan to both of its pools, which keeps their offsets equal.
"""

from typing import Protocol

import torch
from torch import Tensor

from kvpool.arguments import as_count, check_same_length, vector_length
from kvpool.ledger import Ledger
from kvpool.pages import pages_of, slots_of
from kvpool.transfer import HOST, upload


class Plan(Protocol):
    page_count: int
    """New pages needed from each pool."""
    reads_last_loc: bool
    """Whether some request goes on in a partly filled page."""

    def place(self, pages: Tensor, last_loc: Tensor) -> Tensor:
        """Return each token's slot in a new tensor, given one pool's new pages and last slots."""


def leading_slots(pages: Tensor, slot_count: int, ledger: Ledger) -> Tensor:
    """Return the first `slot_count` slots of `pages`, which are just enough, in a new tensor."""
    slots = slots_of(pages, ledger.offsets, ledger.page_size)
    return slots[:slot_count] if slot_count % ledger.page_size else slots


class ExtendPlan:
    """Each request fills its last page, then takes new ones."""

    def __init__(
        self,
        ledger: Ledger,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
    ) -> None:
        batch_size = vector_length("seq_lens_cpu", seq_lens_cpu, HOST)
        check_same_length(HOST, batch_size, "seq_lens_cpu", prefix_lens_cpu=prefix_lens_cpu)
        check_same_length(
            ledger.device,
            batch_size,
            "seq_lens_cpu",
            prefix_lens=prefix_lens,
            seq_lens=seq_lens,
            last_loc=last_loc,
        )
        self.token_count = as_count("extend_num_tokens", extend_num_tokens)
        self.spans: list[tuple[int, int]] = list(
            zip(prefix_lens_cpu.tolist(), seq_lens_cpu.tolist(), strict=True)
        )
        self.page_count = 0
        self.reads_last_loc = False
        self._ledger = ledger
        self._gapless = True
        self._picks: Tensor | None = None
        self._measure()

    def _measure(self) -> None:
        page_size = self._ledger.page_size
        token_count = 0
        for prefix_len, seq_len in self.spans:
            if not 0 <= prefix_len <= seq_len:
                raise ValueError(
                    "each request needs 0 <= prefix_lens_cpu <= seq_lens_cpu, "
                    f"not {prefix_len} and {seq_len}"
                )
            if prefix_len == seq_len:
                continue
            if prefix_len % page_size:
                self.reads_last_loc = True
            if prefix_len % page_size or token_count % page_size:
                self._gapless = False
            token_count += seq_len - prefix_len
            self.page_count += -prefix_len // page_size - -seq_len // page_size
        if token_count != self.token_count:
            raise ValueError(
                f"extend_num_tokens is {self.token_count}, but the lengths add {token_count} tokens"
            )

    def place(self, pages: Tensor, last_loc: Tensor) -> Tensor:
        ledger = self._ledger
        if self._gapless:
            return leading_slots(pages, self.token_count, ledger)
        if self.reads_last_loc:
            last_pages = pages_of(last_loc, ledger.page_size)
            if len(self.spans) == 1:
                start = self.spans[0][0] % ledger.page_size
                slots = slots_of(torch.cat((last_pages, pages)), ledger.offsets, ledger.page_size)
                return slots[start : start + self.token_count]
            pages = torch.cat((pages, last_pages))
        if self._picks is None:
            self._picks = self._pick_tokens()
        return slots_of(pages, ledger.offsets, ledger.page_size).index_select(0, self._picks)

    def _pick_tokens(self) -> Tensor:
        """Return each token's index among the slots of the new pages and then the last pages.

        A request is at most two stretches of those, so the upload grows with the batch alone.
        """
        page_size, device = self._ledger.page_size, self._ledger.device
        shifts, lengths = [], []
        token = new_slot = 0
        for request, (prefix_len, seq_len) in enumerate(self.spans):
            in_last_page = min(-prefix_len % page_size, seq_len - prefix_len)
            if in_last_page:
                last_page_start = (self.page_count + request) * page_size
                shifts.append(last_page_start + prefix_len % page_size - token)
                lengths.append(in_last_page)
                token += in_last_page
            if in_new_pages := seq_len - prefix_len - in_last_page:
                shifts.append(new_slot - token)
                lengths.append(in_new_pages)
                token += in_new_pages
                new_slot += in_new_pages + -in_new_pages % page_size
        table = upload(shifts + lengths, device)
        picks = table[: len(shifts)].repeat_interleave(table[len(shifts) :], output_size=token)
        return picks.add_(torch.arange(token, device=device))

    def checked_tail_length(self, swa_tail_len: int) -> int:
        """Return `swa_tail_len` if this extension may be allocated with a tail that long."""
        tail_length = as_count("swa_tail_len", swa_tail_len)
        if len(self.spans) != 1:
            raise ValueError(f"alloc_extend_swa_tail takes one request, not {len(self.spans)}")
        page_size = self._ledger.page_size
        prefix_len, seq_len = self.spans[0]
        if prefix_len % page_size:
            raise ValueError(
                f"the prefix must be a multiple of page_size {page_size}, not {prefix_len}"
            )
        if tail_length > self.token_count:
            raise ValueError(
                f"swa_tail_len {tail_length} exceeds extend_num_tokens {self.token_count}"
            )
        if tail_length and (seq_len - tail_length) % page_size:
            raise ValueError(
                f"swa_tail_len {tail_length} starts the tail at {seq_len - tail_length}, "
                f"which is not a multiple of page_size {page_size}"
            )
        return tail_length


class DecodePlan:
    """One token a request. `seq_lens` counts that token."""

    def __init__(
        self, ledger: Ledger, seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor
    ) -> None:
        batch_size = vector_length("seq_lens_cpu", seq_lens_cpu, HOST)
        check_same_length(
            ledger.device, batch_size, "seq_lens_cpu", seq_lens=seq_lens, last_loc=last_loc
        )
        lengths: list[int] = seq_lens_cpu.tolist()
        if lengths and min(lengths) < 1:
            raise ValueError(f"seq_lens_cpu must be at least 1 to decode, not {min(lengths)}")
        page_size = ledger.page_size
        self._ledger = ledger
        self._openers: list[int] = []
        self._openers_on_device: Tensor | None = None
        self.page_count = batch_size
        if page_size > 1:
            self._openers = [i for i, length in enumerate(lengths) if length % page_size == 1]
            self.page_count = len(self._openers)
        self.reads_last_loc = self.page_count < batch_size

    def place(self, pages: Tensor, last_loc: Tensor) -> Tensor:
        page_size = self._ledger.page_size
        if not self.reads_last_loc:
            return pages.clone() if page_size == 1 else pages.mul(page_size)
        slots = last_loc.long().add(1)
        if not self.page_count:
            return slots
        if self._openers_on_device is None:
            self._openers_on_device = upload(self._openers, self._ledger.device)
        return slots.index_copy_(0, self._openers_on_device, pages.mul(page_size))
