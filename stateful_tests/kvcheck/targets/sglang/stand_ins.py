"""numpy equivalents of SGLang's allocator kernels, under the kernels' own argument names.

A tensor argument arrives as the kernel's pointer sees it: flat memory from its first element to
the end of its storage, whatever its shape and strides. `programs` is the size of the launch grid.
Each returns the names of the free lists that the kernel would have read past the end of. Any other
access past the end raises.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Memory = NDArray[Any]
Overruns = list[str]


def extend(
    programs: int,
    *,
    pre_lens_ptr: Memory,
    seq_lens_ptr: Memory,
    last_loc_ptr: Memory,
    free_page_ptr: Memory,
    out_indices: Memory,
    page_size: int,
    bs_upper: int | None = None,
) -> Overruns:
    """Each request fills its last page, then takes pages from the front of the free list."""
    slots: list[int] = []
    pages_taken = 0
    for request in range(programs):
        slot = int(last_loc_ptr[request]) + 1
        position, stop = int(pre_lens_ptr[request]), int(seq_lens_ptr[request])
        while position < stop:
            if position % page_size == 0:
                slot = _free_page(free_page_ptr, pages_taken) * page_size
                pages_taken += 1
            count = min(stop - position, page_size - position % page_size)
            slots += range(slot, slot + count)
            position += count
    out_indices[: len(slots)] = slots
    return _too_short(pages_taken, free_page_ptr=free_page_ptr)


def decode(
    programs: int,
    *,
    seq_lens_ptr: Memory,
    last_loc_ptr: Memory,
    free_page_ptr: Memory,
    out_indices: Memory,
    page_size: int,
    bs_upper: int | None = None,
    swa_free_page_ptr: Memory | None = None,
    full_to_swa_ptr: Memory | None = None,
    req_pool_indices_ptr: Memory | None = None,
    req_to_token_ptr: Memory | None = None,
    req_to_token_stride: int = 0,
    FUSED: bool = False,
    HAS_SWA: bool = False,
) -> Overruns:
    """One slot a request. The fused form keeps its row up to date, and can pair the slot too."""
    pages_taken = 0
    for request in range(programs):
        position = int(seq_lens_ptr[request]) - 1
        starts_page = position % page_size == 0
        if FUSED:
            assert req_pool_indices_ptr is not None
            assert req_to_token_ptr is not None
            row = req_to_token_ptr[int(req_pool_indices_ptr[request]) * req_to_token_stride :]
        if starts_page:
            slot = _free_page(free_page_ptr, pages_taken) * page_size
        else:
            slot = int(row[position - 1] if FUSED else last_loc_ptr[request]) + 1
        out_indices[request] = slot
        if FUSED:
            row[position] = slot
        if FUSED and HAS_SWA:
            assert swa_free_page_ptr is not None
            assert full_to_swa_ptr is not None
            if starts_page:
                full_to_swa_ptr[slot] = _free_page(swa_free_page_ptr, pages_taken) * page_size
            else:
                full_to_swa_ptr[slot] = full_to_swa_ptr[slot - 1] + 1
        pages_taken += starts_page
    swa_list = swa_free_page_ptr if FUSED and HAS_SWA else None
    return _too_short(pages_taken, free_page_ptr=free_page_ptr, swa_free_page_ptr=swa_list)


def take_swa_pages(
    programs: int,
    *,
    full_page_representatives: Memory,
    mapping: Memory,
    swa_pages: Memory,
    peers_mapped: Memory,
    page_mappings_valid: Memory,
    num_pages: int,
    index_stride: int,
    page_size: int,
    CHECK_PAGE_MAPPINGS: bool,
    BLOCK_PAGES: int,
    BLOCK_OFFSETS: int,
) -> Overruns:
    """Given one slot of each full page, report its peer's page and unmap the whole full page."""
    slots = full_page_representatives[np.arange(num_pages) * index_stride]
    peers = mapping[slots]
    swa_pages[:num_pages] = peers // page_size
    peers_mapped[:num_pages] = peers > 0
    page_mates = (slots - slots % page_size)[:, None] + np.arange(page_size)
    if CHECK_PAGE_MAPPINGS:
        entries = mapping[page_mates]
        agrees = (entries <= 0) | (entries // page_size == (peers // page_size)[:, None])
        page_mappings_valid[:num_pages] = (peers > 0) & agrees.all(axis=1)
    mapping[page_mates] = 0
    return []


def assign_rows(
    programs: int,
    *,
    req_pool_indices: Memory,
    req_to_token: Memory,
    start_offset: Memory,
    end_offset: Memory,
    out_cache_loc: Memory,
    pool_len: int,
    bs_upper: int,
) -> Overruns:
    """Deal the slots that were reserved for drafts out to the requests' rows."""
    dealt = 0
    for request in range(programs):
        row = req_to_token[int(req_pool_indices[request]) * pool_len :]
        start, stop = int(start_offset[request]), int(end_offset[request])
        row[start:stop] = out_cache_loc[dealt : dealt + stop - start]
        dealt += stop - start
    return []


def _free_page(free_pages: Memory, index: int) -> int:
    return int(free_pages[index]) if index < len(free_pages) else 0


def _too_short(pages_taken: int, **free_lists: Memory | None) -> Overruns:
    return [n for n, pages in free_lists.items() if pages is not None and len(pages) < pages_taken]


BY_KERNEL_NAME: dict[str, Callable[..., Overruns]] = {
    "alloc_decode_kernel": decode,
    "alloc_extend_kernel": extend,
    "assign_req_to_token_pool": assign_rows,
    "get_and_clear_swa_pages_kernel": take_swa_pages,
}
