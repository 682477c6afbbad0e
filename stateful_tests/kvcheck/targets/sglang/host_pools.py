"""HiCache's host pools with SGLang's own allocators and no buffers, and its streams."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvcheck.layers.allocator.engine import on_host
from kvcheck.sync.emulated import streams
from kvcheck.sync.observer import suspended
from kvcheck.targets.loading.placeholders import Omitted
from kvcheck.targets.loading.release import Release

FULL, SWA, STATE = "full", "SWA", "state"

_ASSEMBLER = "srt.mem_cache.hybrid_cache.hybrid_pool_assembler"
_TREE = "srt.mem_cache.unified_radix_cache"
_USERS_OF_STREAMS = ("srt.mem_cache.l2_transfer", "srt.managers.cache_controller", _TREE)


@dataclass(eq=False)
class Transfer(streams.Work):
    """One launch of a copy kernel, with the slots that it was given."""

    to_host: bool
    pool: str
    host_slots: list[int]
    device_slots: list[int]
    may_be_awaited: bool


_DEVICE_MODULE = SimpleNamespace(
    Event=streams.PolledEvent,
    Stream=streams.Stream,
    stream=streams.stream,
    current_stream=streams.current_stream,
)
# Takes the direction, the host pool, its slots and the device's.
Launch = Callable[[bool, Any, list[int], list[int]], None]


class _WithoutBuffers:
    device = "cpu"
    layer_num = size_per_token = 1
    can_use_write_back_jit = True  # As on CUDA, where a backup's host indices stay on the host.

    def __init__(self, label: str, pages: int, page_size: int, layout: str, launch: Launch) -> None:
        self.page_num, self.page_size, self.size = pages, page_size, pages * page_size
        self.label, self.layout, self._on_launch = label, layout, launch
        self.lock = threading.RLock()
        self.clear()

    def __getattr__(self, name: str) -> Any:
        raise Omitted(f"SGLang reads {name} of its host pool, which kvcheck omits")

    def destroy(self) -> None:
        pass

    def prepare_transfer_indices(self, host: Tensor, device: Tensor, io_backend: str) -> Any:
        return host, device

    def backup_from_device_all_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, *_: Any, **__: Any
    ) -> None:
        self._launch(True, host_indices, device_indices)

    def load_to_device_per_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, *_: Any, **__: Any
    ) -> None:
        self._launch(False, host_indices, device_indices)

    def _launch(self, to_host: bool, host_indices: Tensor, device_indices: Tensor) -> None:
        with suspended():
            slots = host_slots(host_indices, self.page_size).tolist(), device_indices.tolist()
        self._on_launch(to_host, self, *slots)


@contextmanager
def supplied(release: Release, pages: dict[str, int], launch: Launch) -> Iterator[list[Any]]:
    """While SGLang builds its cache, it gets these pools. The list has those that it has taken."""
    assembler, taken = _assembler(release), []

    def build(label: str, base: type, page_size: int) -> Any:
        layout = release.module("srt.runtime_context").get_memory().hicache_mem_layout
        taken.append(_derived(base)(label, pages[label], page_size, layout, launch))
        return taken[-1]

    def kv_pool(*, page_size: int, pool_label: str = "kv", **unused: Any) -> Any:
        base = release.module("srt.mem_cache.pool_host.base").HostKVCache
        return build(SWA if pool_label == "swa" else FULL, base, page_size)

    state_pool = assembler.MambaPoolHost
    with (
        patch.object(assembler, "build_kv_host_pool", kv_pool),
        patch.object(assembler, "MambaPoolHost", lambda *_, **__: build(STATE, state_pool, 1)),
        patch("atexit.register"),  # An exit handler would keep every cache alive.
    ):
        yield taken


@cache
def _assembler(release: Release) -> Any:
    """Imports HiCache, and gives it our streams for good."""
    with suspended():
        for module in map(release.module, _USERS_OF_STREAMS):
            vars(module)["device_module"] = _DEVICE_MODULE
        # It warns of every backup that finds no room, which here is routine.
        logging.getLogger(f"sglang.{_TREE}").setLevel(logging.CRITICAL)
        return release.module(_ASSEMBLER)


@cache
def _derived(base: Any) -> Any:
    unused = dict.fromkeys(base.__abstractmethods__ - vars(_WithoutBuffers).keys())
    return type("HostPoolWithoutBuffers", (_WithoutBuffers, base), unused)


def host_slots(indices: Tensor | None, page_size: int) -> NDArray[np.int64]:
    """The oracle keeps page 0 for padding, and SGLang's host pools do not."""
    return np.zeros(0, np.int64) if indices is None else on_host(indices) + page_size


def free_host_pages(pool: Any) -> list[int]:
    """Duplicates included. A page counts from its first free slot."""
    size, chunks = pool.page_size, (pool.free_slots, *vars(pool).get("release_slots", ()))
    counts = np.bincount(np.concatenate(list(map(on_host, chunks))) // size + 1)
    return list(np.repeat(np.arange(len(counts)), -(-counts // size)).tolist())
