"""kvpool's caches as an engine for the cache layer."""

from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

import kvpool
from kvcheck.allocator.adapter import AllocatorEngine
from kvcheck.cache.engine import CacheEngine, pages_of_node
from kvcheck.targets import builtin_fingerprints
from kvoracle.cache.snapshot import Answers, CachedPage, Row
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
        self._told = Answers()
        self._slots_told: Tensor | None = None
        self.cache = (kvpool.RadixCache if self.caches_prefixes else kvpool.ChunkCache)(
            allocator.allocator,
            row_count=geometry.row_count,
            row_length=geometry.row_length,
            window=geometry.window or None,
            eviction_interval=int(options.get("interval", "1")),
        )

    def admit(self, request: str, prompt: bytes, shielded: bool) -> None:
        self._told = Answers(match=self.cache.match_length(prompt))
        self.requests[request] = self.cache.admit(prompt, shielded=shielded)

    def prefill(self, batch: Sequence[tuple[str, int]]) -> Tensor | None:
        requests, counts = self._columns(batch)
        takes_the_rest = counts == [r.prompt_length - r.committed for r in requests]
        return self.cache.prefill(requests, None if takes_the_rest else counts)

    def decode(self, batch: Sequence[tuple[str, int]]) -> Tensor | None:
        return self.cache.decode(*self._columns(batch))

    def preallocate(self, request: str) -> bool:
        if (granted := self.cache.preallocate(self.requests[request])) is None:
            return False
        self._told = Answers(starts=(granted.start, granted.swa_start))
        self._slots_told = granted.slots
        return True

    def reserve(self, requests: Sequence[str], token_count: int) -> bool:
        batch = [self.requests[name] for name in requests]
        self._slots_told = self.cache.reserve(batch, token_count)
        return self._slots_told is not None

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
        self._told = Answers(freed=self.cache.evict(full_tokens, swa_tokens))

    def flush(self) -> None:
        self.cache.flush()

    def fingerprint(self) -> Hashable:
        return builtin_fingerprints.of_cache(self.cache)

    def answers(self) -> Answers:
        """Each is given once. Slots are read only now, because under the watch that is a sync."""
        told, self._told = self._told, Answers()
        slots, self._slots_told = self._slots_told, None
        requests, may_unlock = self.requests.items(), None
        if "unlock_swa" in self.operations:
            may_unlock = {name: self.cache.can_unlock_swa(request) for name, request in requests}
        return told._replace(
            prompt_left={name: request.prompt_left for name, request in requests},
            may_unlock=may_unlock,
            free_rows=self.cache.free_row_count,
            slots=None if slots is None else slots.flatten().tolist(),
        )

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
        """From the table that attention reads, which a request's own view might not be part of."""
        table = self.cache.row_table
        return {
            name: Row(
                table[request.row, : len(self.cache.slots(request))].tolist(),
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
