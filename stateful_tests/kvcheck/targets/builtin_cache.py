"""kvpool's caches as an engine for the cache layer."""

from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

import kvpool
from kvcheck.allocator.adapter import AllocatorEngine
from kvcheck.cache.engine import CacheEngine, pages_of_node
from kvcheck.targets import builtin_fingerprints
from kvoracle.cache.snapshot import CachedPage, Row
from kvoracle.geometry import Geometry, Variant

_OPERATIONS = (
    *("admit", "prefill", "decode", "reserve", "commit", "checkpoint"),
    *("finish", "abort", "retract", "evict", "flush", "free_group_begin", "free_group_end"),
)


class BuiltinCache(CacheEngine):
    def __init__(
        self, allocator: AllocatorEngine, geometry: Geometry, options: Mapping[str, str]
    ) -> None:
        self.allocator = allocator
        self.caches_prefixes = options.get("cache", "radix") == "radix"
        operations = list(_OPERATIONS)
        if geometry.hybrid:
            operations.append("preallocate")
        if geometry.hybrid and self.caches_prefixes:
            operations.append("unlock_swa")
        self.operations = {name: name for name in operations}
        self._geometry = geometry
        self.requests: dict[str, kvpool.Request] = {}
        self.cache = (kvpool.RadixCache if self.caches_prefixes else kvpool.ChunkCache)(
            allocator.allocator,
            row_count=geometry.row_count,
            row_length=geometry.row_length,
            window=geometry.window or None,
            eviction_interval=int(options.get("interval", "1")),
        )

    def admit(self, request: str, prompt: bytes, shielded: bool) -> None:
        self.requests[request] = self.cache.admit(prompt, shielded=shielded)

    def prefill(self, batch: Sequence[tuple[str, int]]) -> Tensor | None:
        return self.cache.prefill(*self._columns(batch))

    def decode(self, batch: Sequence[tuple[str, int]]) -> Tensor | None:
        return self.cache.decode(*self._columns(batch))

    def preallocate(self, request: str) -> bool:
        return self.cache.preallocate(self.requests[request]) is not None

    def reserve(self, requests: Sequence[str], token_count: int) -> bool:
        batch = [self.requests[name] for name in requests]
        return self.cache.reserve(batch, token_count) is not None

    def commit(self, request: str, tokens: bytes) -> None:
        self.cache.commit(self.requests[request], tokens)

    def checkpoint(self, request: str) -> None:
        self.cache.checkpoint(self.requests[request])

    def unlock_swa(self, request: str) -> None:
        self.cache.unlock_swa(self.requests[request])

    def finish(self, request: str) -> None:
        self.cache.finish(self.requests.pop(request))

    def abort(self, request: str) -> None:
        self.cache.abort(self.requests.pop(request))

    def retract(self, request: str) -> None:
        self.cache.retract(self.requests.pop(request))

    def evict(self, full_tokens: int, swa_tokens: int) -> None:
        self.cache.evict(full_tokens, swa_tokens)

    def flush(self) -> None:
        self.cache.flush()

    def fingerprint(self) -> Hashable:
        return builtin_fingerprints.of_cache(self.cache)

    def cached_pages(self) -> Sequence[CachedPage]:
        pages: list[CachedPage] = []
        prefix = b""
        for run in self.cache.cached_runs():
            prefix = prefix[: run.start] + bytes(run.tokens)
            pages += pages_of_node(
                prefix,
                run.slots.tolist(),
                self._geometry.page_size,
                live=run.live,
                full_locked=run.full_locked,
                swa_locked=run.swa_locked,
            )
        return pages

    def rows(self) -> Mapping[str, Row]:
        return {
            name: Row(
                self.cache.slots(request).tolist(),
                request.committed,
                request.protected,
                request.floor,
                request.prompt_length if request.shield else 0,
            )
            for name, request in self.requests.items()
        }

    def sizes(self) -> Mapping[str, int]:
        states = self.cache.sizes()._asdict()
        sizes = {f"full_{state}": counts.full for state, counts in states.items()}
        if self._geometry.variant is not Variant.SINGLE:
            sizes |= {f"swa_{state}": counts.swa for state, counts in states.items()}
        return sizes

    def _columns(self, batch: Sequence[tuple[str, int]]) -> tuple[list[kvpool.Request], list[int]]:
        return [self.requests[name] for name, _ in batch], [number for _, number in batch]
