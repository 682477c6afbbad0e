"""kvpool's caches as an engine for the cache layer."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

import kvpool
from kvcheck.layers.allocator.engine import AllocatorEngine, on_host, pages_in
from kvcheck.layers.cache.engine import CacheEngine, HostActivity
from kvcheck.layers.cache.reading import RowReader, pages_of_node
from kvcheck.targets.kvpool import fingerprints
from kvoracle import AllocatorSnapshot
from kvoracle.cache import snapshot
from kvoracle.cache.commands import CACHE_COMMANDS
from kvoracle.cache.snapshot import Answers, CachedPage, Row
from kvoracle.geometry import Geometry, Variant
from kvpool.cache.host import Copy, HostTier
from kvpool.cache.results import CachedRun

_FORWARDED = "commit", "checkpoint", "unlock_swa", "resume", "trim"  # Each takes a request first.


class BuiltinCache(CacheEngine):
    def __init__(
        self, allocator: AllocatorEngine, geometry: Geometry, options: Mapping[str, str]
    ) -> None:
        self.allocator = allocator
        self.caches_prefixes = options.get("cache", "radix") == "radix"
        self.operations = {
            kind.verb: kind.verb for kind in CACHE_COMMANDS if kind.applies(geometry)
        }
        if not self.caches_prefixes:  # It has no locks.
            self.operations.pop("unlock_swa", None)
        self._geometry = geometry
        self.requests: dict[str, kvpool.Request] = {}
        self._readers = defaultdict[int, RowReader](RowReader)  # By row.
        self._told = Answers()
        self._slots_told: Tensor | None = None
        self._copies: dict[str, Copy] = {}
        self._host_pools: AllocatorEngine | None = None
        arguments: dict[str, Any] = {
            "row_count": geometry.row_count,
            "row_length": geometry.row_length,
            "window": geometry.window or None,
            "eviction_interval": int(options.get("interval", "1")),
            "overlap": geometry.overlap,
        }
        if geometry.host_pages:
            arguments["host"] = host = _host_allocator(geometry.host)
            self._host_pools = AllocatorEngine(host, free_pages)
        self.cache: kvpool.Cache = (
            kvpool.RadixCache(allocator.allocator, bigram=geometry.bigram, **arguments)
            if self.caches_prefixes
            else kvpool.ChunkCache(allocator.allocator, **arguments)
        )

    def method(self, name: str) -> Callable[..., Any]:
        if name not in _FORWARDED:
            return super().method(name)
        return lambda request, *more: getattr(self.cache, name)(self.requests[request], *more)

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

    def finish(self, request: str) -> None:
        self.cache.finish(self.requests[request])
        self._forget_released()

    def abort(self, request: str) -> None:
        self.cache.abort(self.requests[request])
        self._forget_released()

    def retract(self, request: str) -> None:
        self.cache.retract(self.requests.pop(request))

    def evict(self, full_tokens: int, swa_tokens: int) -> None:
        self._told = Answers(freed=self.cache.evict(full_tokens, swa_tokens))

    def flush(self) -> None:
        self.cache.flush()

    def retire(self) -> None:
        released = self.cache.retire()
        self.requests = {name: r for name, r in self.requests.items() if r not in released}

    def abort_turn(self, request: str) -> None:
        if self.cache.abort_turn(self.requests[request]) is not None:
            del self.requests[request]

    def back_up(self, copy: str, tokens: bytes) -> None:
        self._note(copy, self._host.back_up(tokens))

    def write_back(self, copy: str) -> None:
        self._note(copy, self._host.write_back())

    def load_back(self, copy: str, prompt: bytes) -> None:
        self._note(copy, self._host.load_back(prompt))

    def acknowledge(self, copy: str) -> None:
        self._host.acknowledge(self._copies.pop(copy))

    def evict_host(self, full_tokens: int, swa_tokens: int) -> None:
        self._host.evict(full_tokens, swa_tokens)

    def fingerprint(self) -> Hashable:
        return fingerprints.of_cache(self.cache)

    def answers(self, unnamed: Container[str]) -> Answers:
        """Each is given once. Slots are read only now, because under the watch that is a sync."""
        told, self._told = self._told, Answers()
        slots, self._slots_told = self._slots_told, None
        requests = [(name, each) for name, each in self.requests.items() if name not in unnamed]
        may_unlock = None
        if "unlock_swa" in self.operations:
            may_unlock = {name: r.running and self.cache.can_unlock_swa(r) for name, r in requests}
        return told._replace(
            prompt_left={name: request.prompt_left for name, request in requests},
            may_unlock=may_unlock,
            free_rows=self.cache.free_row_count,
            slots=None if slots is None else slots.flatten().tolist(),
        )

    def cached_pages(self) -> Sequence[CachedPage]:
        return self._pages_of(self.cache.cached_runs())

    def pages_along(self, tokens: bytes) -> Sequence[CachedPage]:
        return self._pages_of(self.cache.cached_runs(along=tokens))

    def host_activity(self) -> HostActivity | None:
        if self._host_pools is None:
            return None
        copies = {
            name: snapshot.Copy(
                copy.to_host,
                (bytes(copy.tokens),),
                (copy.full_source.tolist(), copy.swa_source.tolist()),
                (copy.full_target.tolist(), copy.swa_target.tolist()),
            )
            for name, copy in self._copies.items()
        }
        return HostActivity(_sizes_of(self._host, self._geometry.host.variant), copies)

    def host_contents(self, whole: bool) -> tuple[AllocatorSnapshot, Sequence[CachedPage]]:
        assert self._host_pools is not None
        pools, _ = self._host_pools.snapshot(self._geometry.host.variant)
        return pools, self._pages_of(self._host.cached_runs())

    def rows(self, known: Mapping[str, Row]) -> Mapping[str, Row]:
        return {name: known.get(name) or self._row(each) for name, each in self.requests.items()}

    def sizes(self) -> Mapping[str, int]:
        return _sizes_of(self.cache, self._geometry.variant)

    @property
    def _host(self) -> HostTier:
        assert isinstance(self.cache, kvpool.RadixCache)
        return self.cache.host

    def _row(self, request: kvpool.Request) -> Row:
        """Read from the table that attention uses, as a request's own view could differ from it."""
        length = len(self.cache.slots(request)) if request.running else request.allocated
        slots = self._readers[request.row](self.cache.row_table[request.row, :length])
        return Row(slots, request.committed, request.protected, request.floor, request.shield)

    def _pages_of(self, runs: Iterable[CachedRun]) -> list[CachedPage]:
        pages: list[CachedPage] = []
        prefix = b""
        for run in runs:
            prefix = prefix[: run.start and run.start + self._geometry.bigram] + bytes(run.tokens)
            pages += pages_of_node(
                prefix,
                on_host(run.slots),
                self._geometry.page_size,
                live=run.live,
                full_locked=run.full_locked,
                swa_locked=run.swa_locked,
            )
        return pages

    def _note(self, name: str, copy: Copy | None) -> None:
        if copy is not None:
            self._copies[name] = copy

    def _forget_released(self) -> None:
        """One that has ended keeps its row while a step of its is in flight."""
        self.requests = {n: r for n, r in self.requests.items() if r.running or r.queries_in_flight}

    def _columns(self, batch: Sequence[tuple[str, int]]) -> tuple[list[kvpool.Request], list[int]]:
        return [self.requests[name] for name, _ in batch], [number for _, number in batch]


def _sizes_of(tier: Any, variant: Variant) -> dict[str, int]:
    states = tier.sizes()._asdict()
    sizes = {f"full_{state}": counts.full for state, counts in states.items()}
    if variant is not Variant.SINGLE:
        sizes |= {f"swa_{state}": counts.swa for state, counts in states.items()}
    return sizes


def _host_allocator(host: Geometry) -> kvpool.HybridAllocator | kvpool.PoolAllocator:
    size, size_swa = host.pages * host.page_size, host.swa_pages * host.page_size
    if host.hybrid:
        return kvpool.HybridAllocator(size, size_swa, host.page_size, backend="torch")
    return kvpool.PoolAllocator(size, host.page_size, backend="torch")


def free_pages(pool: kvpool.PoolAllocator) -> Any:
    return pages_in(pool._full.read_pages())
