"""What kvcheck is told of a FreeToken release."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch

from kvcheck.protocol import Allocator, Cache, Engine, Scheduler, Spec
from kvcheck.targets.freetoken.allocator import HybridAllocator, SingleAllocator
from kvcheck.targets.freetoken.cache import FlushingCache, SchedulerCache
from kvcheck.targets.freetoken.scheduler import FlushingLoop, Loop
from kvcheck.targets.freetoken.server import Server, Shape
from kvcheck.targets.loading.release import Release

# The private names that the adapter calls.
_NEEDED = {
    ("scheduler.cache", "CacheManager"): "_allocate _free _free_swa _page_to_token "
    "available_size swa_available_size ensure_swa_slots lazy_free_region unlock",
    ("scheduler.scheduler", "Scheduler"): "_process_one_msg _prepare_batch _forward "
    "_process_last_data overlap_loop normal_loop run_when_idle",
    ("scheduler.prefill", "PrefillAdder"): "try_add_one",
    ("kvcache.hybrid_swa_pool", "HybridSWAKVCache"): "alloc_swa swa_available_size "
    "translate_loc_from_full_to_swa",
    ("kvcache.swa_radix_cache", "SWARadixCache"): "size_info",
}


class FreeToken(Engine):
    name = "freetoken"
    page_sizes = (1, 4)
    cache_options: ClassVar[Mapping[str, Sequence[str]]] = {
        "cache": ("radix", "naive"),
        "loop": ("overlap", "normal"),
    }
    scheduler_options: ClassVar[Mapping[str, Sequence[str]]] = {"cache": ("radix", "naive")}
    scheduler_features = ("overlap",)
    scheduler_settings: ClassVar[Mapping[str, Sequence[str]]] = {
        "max_running_req": ("1", "2", "3", "8"),
        "max_extend_tokens": ("1", "3", "4", "8", "16", "32"),
        "swa_eviction_interval": ("1", "2", "4", "8"),
    }

    def __init__(self, release: Release) -> None:
        self._release = release
        self._server = Server(release)
        for (module, owner), names in _NEEDED.items():
            release.require(release.module(module), owner)
            release.require(getattr(release.module(module), owner), *names.split())
        self._managers = release.module("scheduler.cache")
        release.require(self._managers, "_SWA_EVICTION_INTERVAL")
        sizing = release.module("kvcache.hybrid_swa_pool")
        release.require(sizing, "_swa_paged_num_tokens", "_naive_swa_num_tokens")

    def allocator(self, spec: Spec) -> Allocator | None:
        if spec.variant == "pure-swa":
            return None
        no_rows = torch.zeros((0, 0), dtype=torch.int32, device=spec.device)
        pool = self._server.pool(_shape(spec))
        manager = self._managers.CacheManager(
            spec.pages, spec.page_size, no_rows, "naive", swa_pool=pool
        )
        return (SingleAllocator if pool is None else HybridAllocator)(manager, spec)

    def cache(self, spec: Spec) -> Cache | None:
        if spec.variant == "pure-swa":
            return None
        kind = FlushingCache if hasattr(self._managers.CacheManager, "flush") else SchedulerCache
        self._server.evict_every(1)  # So that short requests free their windows.
        return kind(self._server, _shape(spec), spec)

    def scheduler(self, spec: Spec) -> Scheduler | None:
        if spec.variant == "pure-swa" or (spec.variant == "hybrid" and spec.page_size > 1):
            return None  # FreeToken's start-up refuses a window at any other page size.
        kind = FlushingLoop if hasattr(self._server.messages, "FlushCacheBackendMsg") else Loop
        return kind(self._server, spec)

    def weight(self, layer: str, spec: Spec) -> float:
        """Most goes to the cache with the most states, at the page size that a server gives it."""
        if (spec.variant, spec.options.get("cache")) != ("hybrid", "radix"):
            return 0.1
        return 1.0 if spec.page_size == 1 else 0.3

    def details(self) -> Mapping[str, str]:
        return {
            "version": self._release.source.version,
            "stubs": ", ".join(self._release.stubs()),
            "imitated": "the model and the C++ key comparison; below the scheduler layer also the "
            "loop and its budgets, and there windows are freed at every decode step",
            "sized": "at the scheduler layer FreeToken sizes the SWA pool, often above swa-pages",
            "unserved": "a server has this hybrid pool only at page size 1",
        }


def _shape(spec: Spec) -> Shape:
    swa_slots = spec.swa_pages * spec.page_size
    rows = spec.row_count, spec.row_length
    return Shape(spec.page_size, spec.pages, swa_slots, spec.window, *rows, spec.device)
