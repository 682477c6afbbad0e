"""What a hybrid verifies before a free changes anything: contracts, then debug comparisons.

Throughout, `swa_pages` is None for a full-only free. A slot that is not held has no peer to speak
of, and a missing peer is no page, so each predicate passes over the other's offenders: one
mistake breaks one contract.
"""

import torch
from torch import Tensor

from kvpool.contracts import PAGE_HELD, PEER_MAPPED, PEER_RELEASED
from kvpool.debug import compare_pages, require_equal_offsets
from kvpool.ledger import Ledger
from kvpool.pages import join, page_heads, pages_of, spread_over_slots
from kvpool.peers import PeerTable


def audit_runs(
    ledger: Ledger, peers: PeerTable, runs: list[Tensor], frees_full: bool, frees_swa: bool
) -> None:
    """Verify a free by length, and then note that its pages are no longer held."""
    page_size = ledger.page_size
    heads = page_heads(runs, page_size)
    pages = pages_of(heads, page_size)
    swa_pages = pages_of(peers.entries.index_select(0, heads), page_size) if frees_swa else None
    full, swa = (free_list.holdings for free_list in ledger.free_lists)
    if full is not None and swa is not None:
        held = full.may_free_once(pages)
        if swa_pages is not None:
            held &= swa.may_free_once(swa_pages) | (swa_pages == 0)
        held = spread_over_slots(held, runs, page_size)
        ledger.contracts.check(PAGE_HELD, held)
        if swa_pages is None:
            unpaired = spread_over_slots(peers.unpaired(pages), runs, page_size)
            ledger.contracts.check(PEER_RELEASED, unpaired | ~held)
        else:
            mapped = peers.entries.index_select(0, join(runs)) > 0
            ledger.contracts.check(PEER_MAPPED, mapped | ~held)
    if ledger.debug:
        compare_pages("a free by length", pages, pages_of(join(runs), page_size))
        if swa_pages is not None:
            rows = peers.rows(pages)
            require_equal_offsets(rows, pages)
            compare_pages("the SWA side of a free by length", swa_pages, pages_of(rows, page_size))
    if full is not None and frees_full:
        full.mark_released(pages)
    if swa is not None and swa_pages is not None:
        swa.mark_released(swa_pages)


def audit_set(ledger: Ledger, peers: PeerTable, pages: Tensor, swa_pages: Tensor | None) -> None:
    """Verify a set-shaped free. `pages` has one element a slot, and `swa_pages` two."""
    full, swa = (free_list.holdings for free_list in ledger.free_lists)
    if full is not None and swa is not None:
        held = full.may_free_in_set(pages)
        if swa_pages is not None:
            held &= (swa.may_free_in_set(swa_pages) | (swa_pages == 0)).view(2, -1).all(0)
        ledger.contracts.check(PAGE_HELD, held)
        if swa_pages is None:
            ledger.contracts.check(PEER_RELEASED, peers.unpaired(pages) | ~held)
    if ledger.debug and swa_pages is not None:
        compare_pages(
            "the SWA side of a set-shaped free",
            torch.unique(swa_pages[swa_pages > 0]),
            pages_of(peers.rows(pages), ledger.page_size),
        )
