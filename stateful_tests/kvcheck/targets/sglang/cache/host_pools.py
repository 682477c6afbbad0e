"""What SGLang assembles a host tier from: real KV pools, and host pools that hold no K or V."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvcheck.layers.allocator.engine import on_host
from kvcheck.sync.emulated import streams
from kvcheck.sync.observer import suspended
from kvcheck.targets.loading.placeholders import Omitted
from kvcheck.targets.loading.release import Release
from kvcheck.targets.sglang.cache import catalog
from kvcheck.targets.sglang.cache.api import Api
from kvoracle import Geometry

_ASSEMBLER = "srt.mem_cache.hybrid_cache.hybrid_pool_assembler"
_TREE = "srt.mem_cache.unified_radix_cache"
_USERS_OF_STREAMS = ("srt.mem_cache.l2_transfer", "srt.managers.cache_controller", _TREE)


class _WithoutBuffers:
    """A mixin for SGLang's host pool: its allocator is real, and a copy only logs its slots."""

    device = "cpu"
    layer_num = size_per_token = 1
    can_use_write_back_jit = True  # As on CUDA, where a backup's host indices stay on the host.

    def __init__(
        self, page_count: int, page_size: int, memory: Any, log: list[streams.Transfer], swa: bool
    ) -> None:
        self.page_num, self.page_size, self.size = page_count, page_size, page_count * page_size
        self.layout = memory.hicache_mem_layout
        self.lock = threading.RLock()
        self.transfers = log
        self._is_swa = swa
        self._writes_back = memory.hicache_write_policy == catalog.WRITE_BACK
        self.clear()

    def __getattr__(self, name: str) -> Any:
        raise Omitted(f"SGLang reads {name} of its host pool, which kvcheck omits")

    def backup_from_device_all_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, io_backend: str
    ) -> None:
        self._launch(True, host_indices, device_indices)

    def load_to_device_per_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, *_: Any, **__: Any
    ) -> None:
        self._launch(False, host_indices, device_indices)

    def _launch(self, to_host: bool, host_indices: Tensor, device_indices: Tensor) -> None:
        with suspended():
            slots = host_slots(host_indices, self.page_size).tolist(), device_indices.tolist()
        awaited = to_host and self._writes_back
        self.transfers.append(streams.Transfer(to_host, self._is_swa, *slots, awaited))
        streams.current_stream().launch(self.transfers[-1])


class HostPools:
    """Making this imports SGLang's HiCache, and gives it our streams for good."""

    def __init__(self, release: Release, api: Api) -> None:
        self._api = api
        self._assembler = release.module(_ASSEMBLER)
        self._single = api.find("MHATokenToKVPool", "srt.mem_cache.memory_pool")
        self._hybrid = api.find("SWAKVPool", "srt.mem_cache.swa_memory_pool")
        base = api.find("HostKVCache", "srt.mem_cache.pool_host.base")
        unused = dict.fromkeys(base.__abstractmethods__ - vars(_WithoutBuffers).keys())
        self._host = type("HostPoolWithoutBuffers", (_WithoutBuffers, base), unused)
        for module in map(release.module, _USERS_OF_STREAMS):
            vars(module)["device_module"] = streams
        # It warns of every backup that finds no room, which here is routine.
        logging.getLogger(f"sglang.{_TREE}").setLevel(logging.ERROR)

    def device_pool(self, geometry: Geometry, device: str) -> Any:
        """With one layer of each kind, so that each copy is one launch for each pool."""
        size = geometry.page_size
        shape = {"size": geometry.pages * size, "page_size": size, "device": device}
        shape |= {"dtype": torch.float16, "head_num": 1, "head_dim": 1}
        if not geometry.hybrid:
            return self._single(**shape, layer_num=1, enable_memory_saver=False)
        layers = {"full_attention_layer_ids": [0], "swa_attention_layer_ids": [1]}
        return self._hybrid(**shape, **layers, size_swa=geometry.swa_pages * size)

    @contextmanager
    def supplied(self, geometry: Geometry) -> Iterator[None]:
        """Makes SGLang use our bufferless host pools while it builds the cache."""
        memory = self._api.context.get_memory()
        log: list[streams.Transfer] = []

        def build(*, page_size: int, pool_label: str = "kv", **unused: Any) -> Any:
            is_swa = pool_label == "swa"
            page_count = geometry.host_swa_pages if is_swa else geometry.host_pages
            return self._host(page_count, page_size, memory, log, is_swa)

        streams.restart()
        # An exit handler would keep every cache alive.
        with patch.object(self._assembler, "build_kv_host_pool", build), patch("atexit.register"):
            yield


def host_slots(indices: Tensor | None, page_size: int) -> NDArray[np.int64]:
    """The oracle keeps page 0 for padding, and SGLang's host pools do not."""
    return np.zeros(0, np.int64) if indices is None else on_host(indices) + page_size


def free_host_pages(pool: Any) -> list[int]:
    """Duplicates included. A page counts from its first free slot."""
    size, chunks = pool.page_size, (pool.free_slots, *pool.release_slots)
    counts = np.bincount(np.concatenate(list(map(on_host, chunks))) // size + 1)
    return list(np.repeat(np.arange(len(counts)), -(-counts // size)).tolist())
