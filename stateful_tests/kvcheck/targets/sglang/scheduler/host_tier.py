"""What SGLang's scheduler keeps on the host: HiCache, and the KV of a decode server's requests."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from kvcheck.protocol.scheduler import Cached, Pool
from kvcheck.sync.observer import suspended, unheard
from kvcheck.targets.sglang import host_pools
from kvcheck.targets.sglang.cache import catalog, trees
from kvcheck.targets.sglang.cache.server_setup import core_of
from kvcheck.targets.sglang.host_pools import FULL, STATE, SWA
from kvcheck.targets.sglang.scheduler.device import Device
from kvcheck.targets.sglang.scheduler.modules import Modules, replace_function
from kvoracle import Geometry

_STATE_SLOTS = 12
_OFFLOAD = "disaggregation.decode_kvcache_offload_manager"


class HostTier:
    def __init__(self, modules: Modules, geometry: Geometry, device: Device) -> None:
        self._modules, self._geometry, self._device = modules, geometry, device
        self._pools: list[Any] = []
        self._checked: dict[Pool, Any] = {}  # Those whose owners can be told at rest.

    @contextmanager
    def supplied(self) -> Iterator[None]:
        """Around start-up."""
        geometry, release = self._geometry, self._modules.release
        # A decode server's must hold its longest request.
        rows = geometry.pages_for(geometry.row_length) * geometry.row_count
        pages = {FULL: geometry.host_pages or rows, SWA: geometry.host_swa_pages or rows}
        with ExitStack() as stack:
            given = host_pools.supplied(
                release, pages | {STATE: _STATE_SLOTS}, self._device.launch_copy
            )
            self._pools = stack.enter_context(given)
            _have_room(self._modules)
            if geometry.transfer:
                with suspended():
                    offload = self._modules.load(_OFFLOAD)
                build = self._modules.load("mem_cache.hybrid_cache.hybrid_pool_assembler")
                stack.enter_context(
                    patch.object(offload, "build_kv_host_pool", build.build_kv_host_pool)
                )
            yield

    def attach(self, scheduler: Any) -> None:
        """Once the device knows its pools."""
        self._tree = tree = scheduler.tree_cache
        tree.load_back_threshold = 1  # The default, 10 tokens, is much of a pool this small.
        for pool in self._pools:
            self._device.add_host_pool(pool)
            # The Rust core does not show its host slots.
            if not self._geometry.host_pages or core_of(tree) == catalog.PYTHON:
                is_second = any(each.label == pool.label for each in self._checked.values())
                label = f"{'offload' if is_second else 'host'} {pool.label}"
                self._checked[Pool(label, pool.page_num, pool.page_size)] = pool
        if self._geometry.transfer:
            self._move_tags_in_cpu_copies(scheduler.token_to_kv_pool_allocator.get_kvcache())

    def free(self) -> Mapping[Pool, Sequence[int]]:
        return {pool: host_pools.free_host_pages(its) for pool, its in self._checked.items()}

    def cached(self) -> Mapping[Pool, Cached]:
        """HiCache's pools are the first, in the order of its components."""
        if not (self._geometry.host_pages and self._checked):
            return {}
        labels = [FULL, *([SWA] if self._geometry.hybrid else []), *[STATE] * self._geometry.mamba]
        cached = {}
        for pool, its in list(self._checked.items())[: len(labels)]:
            component = self._tree.tree_components[labels.index(its.label)]
            pages: tuple[list[int], list[int]] = [], []
            for node, _ in trees.nodes(self._tree):
                data, size = node.component_data[component], pool.page_size
                firsts = host_pools.host_slots(data.host_value, size)[::size] // size
                pages[len(firsts) > 0 and data.host_lock_ref > 0].extend(firsts.tolist())
            cached[pool] = Cached(*pages)
        return cached

    def _move_tags_in_cpu_copies(self, kv_cache: Any) -> None:
        """A decode server may keep a retracted request's KV in plain tensors."""
        parts = {"full_kv_pool": FULL, "swa_kv_pool": SWA, "mamba_pool": STATE}
        found = {
            label: vars(kv_cache)[name] for name, label in parts.items() if name in vars(kv_cache)
        }
        for label, pool in (found or {FULL: kv_cache}).items():
            copies = _CpuCopies(self._device, label)
            pool.get_cpu_copy, pool.load_cpu_copy = copies.get, copies.load


@cache
def _have_room(modules: Modules) -> None:
    replace_function(
        "available_host_memory_bytes", lambda *_, **__: 1 << 40, is_in_all_releases=False
    )


class _CpuCopies:
    """Each waits for the whole device, as SGLang's own does. That is its choice of backend."""

    def __init__(self, device: Device, label: str) -> None:
        self._device, self._label = device, label

    def get(self, indices: Tensor, *more: object, **options: object) -> Any:
        """As SGLang lays it out: by layer, by chunk, and then K and V."""
        contents = self._device.outside().save(
            self._device.pools[self._label], self._slots(indices)
        )
        return [[[torch.from_numpy(contents)] * 2]]

    def load(self, saved: Any, indices: Tensor, *more: object, **options: object) -> None:
        contents = torch.cat([chunk[0] for chunk in saved[0]]).numpy()
        self._device.outside().restore(
            self._device.pools[self._label], self._slots(indices), contents
        )

    def _slots(self, indices: Tensor) -> list[int]:
        with unheard():
            torch.cuda.synchronize()
            return self._device.slots(self._label, indices.flatten().tolist())
