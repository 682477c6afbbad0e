"""kvpool in place of SGLang's hybrid allocator. Import this only where SGLang 1.0.1 is.

The classes inherit SGLang's, for its scheduler's hooks and its `isinstance` tests, and hand every
operation on pages to kvpool.
"""

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from torch import Tensor

from kvpool.backends import BackendName
from kvpool.hybrid import HybridAllocator
from kvpool.pool import PoolAllocator

_OF_EVERY_POOL = (
    *("alloc_extend", "available_size", "free_group_begin", "free_group_end"),
    *("free_segment", "free_segments", "free_full_segment", "free_full_segments"),
)
_OF_A_HYBRID = (
    *("alloc_extend_swa_tail", "free_swa_segment", "clear"),
    *("full_available_size", "swa_available_size"),
)


def install() -> None:
    """Make SGLang build `HybridTokenToKVPoolAllocator` for hybrid models, in this process."""
    builder = importlib.import_module("sglang.srt.mem_cache.kv_cache_configurator")
    if not hasattr(builder, "SWATokenToKVPoolAllocator"):
        raise RuntimeError("this SGLang builds its hybrid allocator elsewhere; kvpool fits 1.0.1")
    vars(builder)["SWATokenToKVPoolAllocator"] = HybridTokenToKVPoolAllocator


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"kvpool's allocator for SGLang does not support {what}")


def _unless_empty(method: Callable[..., None]) -> Callable[..., None]:
    """SGLang's empty tensors are of any device and dtype, which kvpool would refuse."""

    def call(indices: Tensor, *more: Tensor) -> None:
        if indices.numel():
            method(indices, *more)

    return call


class _Delegate:
    """Binds kvpool's methods on the instance where they fit as they are, which saves a call."""

    def _delegate_to(self, pool: HybridAllocator | PoolAllocator, *methods: str) -> None:
        self.kvpool = pool
        for name in methods:
            setattr(self, name, getattr(pool, name))

    def alloc(self, need_size: int) -> Tensor | None:
        return self.kvpool.alloc(need_size)

    def alloc_decode(
        self,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        req_to_token_write: object = None,
    ) -> Tensor | None:
        if req_to_token_write is not None:
            _refuse("writing rows in alloc_decode: supports_fused_decode_write is False")
        return self.kvpool.alloc_decode(seq_lens, seq_lens_cpu, last_loc)

    def free(self, free_index: Tensor) -> None:
        if free_index.numel():
            self.kvpool.free(free_index)

    def free_full(self, free_index: Tensor) -> None:
        if free_index.numel():
            self.kvpool.free_full(free_index)

    def resize(self, config: object) -> NoReturn:
        _refuse("resizing its pools after CUDA graph capture")


class _InnerPool(_Delegate, BaseTokenToKVPoolAllocator):  # type: ignore[misc]
    release_pages = None
    debug_mode = False

    def __init__(self, pool: PoolAllocator, dtype: torch.dtype, device: str, kvcache: Any) -> None:
        self.size, self.page_size, self.dtype, self.device = (
            pool.size,
            pool.page_size,
            dtype,
            device,
        )
        self.need_sort, self._kvcache = False, kvcache
        self._delegate_to(pool, *_OF_EVERY_POOL)
        self.list_free_pages = pool.list_free_pages

    @property
    def free_pages(self) -> Tensor:
        """A copy, for SGLang's invariant checks. This waits for the device."""
        return torch.tensor(self.list_free_pages(), dtype=torch.int64, device=self.device)

    def clear(self) -> NoReturn:
        _refuse("clearing one pool of the two")

    def get_cpu_copy(self, indices: Tensor, **options: Any) -> Any:
        return self._kvcache.get_cpu_copy(indices, **options)

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor, **options: Any) -> Any:
        return self._kvcache.load_cpu_copy(kv_cache_cpu, indices, **options)


class HybridTokenToKVPoolAllocator(_Delegate, SWATokenToKVPoolAllocator):  # type: ignore[misc]
    """Takes the arguments of `SWATokenToKVPoolAllocator`, and kvpool's `backend`."""

    def __init__(
        self,
        size: int,
        size_swa: int,
        page_size: int,
        dtype: torch.dtype,
        device: str,
        kvcache: Any,
        need_sort: bool,
        req_to_token_pool: object = None,
        *,
        backend: BackendName | None = None,
    ) -> None:
        if need_sort:
            _refuse("prefill-decode disaggregation, which wants its free pages sorted")
        if kvcache.swa_req_ring_size is not None:
            _refuse("a per-request SWA ring")
        # SGLang's tree frees a node's full slots before their peers, which the contracts forbid.
        sizes = size - size % page_size, size_swa - size_swa % page_size
        pool = HybridAllocator(*sizes, page_size, device, check_level="off", backend=backend)
        pool.warm_up()
        self._delegate_to(pool, *_OF_EVERY_POOL, *_OF_A_HYBRID)
        for name in ("free_swa", "set_full_to_swa_mapping", "clear_full_to_swa_mapping"):
            setattr(self, name, _unless_empty(getattr(pool, name)))

        self._size_full, self._size_swa = sizes
        self.page_size, self.dtype, self.device, self.need_sort = page_size, dtype, device, False
        self.free_pages = self.release_pages = None
        self._kvcache, self._req_to_token_pool, self._swa_ring_cost = kvcache, req_to_token_pool, 0
        self.full_attn_allocator, self.swa_attn_allocator = (
            _InnerPool(inner, dtype, device, getattr(kvcache, f"{side}_kv_pool", None))
            for side, inner in (
                ("full", pool.full_attn_allocator),
                ("swa", pool.swa_attn_allocator),
            )
        )
        self.full_to_swa_index_mapping = pool.full_to_swa_index_mapping
        kvcache.register_mapping(self.full_to_swa_index_mapping)
