"""An adapter's cache, as the cache layer drives it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kvcheck import protocol
from kvcheck.layers.allocator.adapted import AdaptedPools
from kvcheck.layers.cache.engine import CacheEngine
from kvcheck.layers.cache.reading import pages_of_node
from kvcheck.lockstep.conformance import Malformed, number, numbers, reading, typed
from kvoracle import Geometry
from kvoracle.cache.commands import CACHE_COMMANDS, Allocation
from kvoracle.cache.snapshot import CachedPage, Row

_COMMANDS = {kind.verb: kind for kind in CACHE_COMMANDS}
_SIZES = [f"{p}_{s}" for p in ("full", "swa") for s in ("available", "evictable", "protected")]


class AdaptedCache(CacheEngine):
    judges_frees = False  # The protocol does not show the calls between cache and allocator.
    allocator: AdaptedPools

    def __init__(
        self, adapter: protocol.Cache, offered: frozenset[str], geometry: Geometry, first_page: int
    ) -> None:
        self.adapter = adapter
        self.allocator = AdaptedPools(adapter, frozenset(), geometry, first_page)
        self.operations = {name: name for name in offered & _COMMANDS.keys()}
        self.caches_prefixes = getattr(adapter, "caches_prefixes", True)
        self._offered = offered
        self._geometry = geometry

    def why_not(self, command: str, requests: Sequence[str]) -> str | None:
        if command == "admit_shielded":
            return "the protocol has no shielded prompts"
        with reading(self.adapter, "why_not"):
            return self.adapter.why_not(command, requests) if "why_not" in self._offered else None

    def method(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            plain = [list(value) if isinstance(value, bytes) else value for value in arguments]
            result = getattr(self.adapter, name)(*plain[: 2 if name == "admit" else None])
            with reading(self.adapter, name):
                return typed(result, bool) if issubclass(_COMMANDS[name], Allocation) else None

        return call

    def cached_pages(self) -> Sequence[CachedPage]:
        with reading(self.adapter, "cached"):
            runs = typed(self.adapter.cached(), Iterable)
            return [page for run in runs for page in self._pages(typed(run, protocol.CachedRun))]

    def rows(self, known: Mapping[str, Row]) -> Mapping[str, Row]:
        with reading(self.adapter, "rows"):
            rows = typed(self.adapter.rows(), Mapping).items()
            return {
                typed(name, str, "a request's name"): self._row(typed(row, protocol.Row, name))
                for name, row in rows
            }

    def sizes(self) -> Mapping[str, int]:
        with reading(self.adapter, "sizes"):
            sizes = typed(self.adapter.sizes(), Mapping) if "sizes" in self._offered else {}
            for name in sizes.keys() - _SIZES:
                raise Malformed(f"the size {name!r}, which is none of {', '.join(_SIZES)}")
            return {name: number(size, name) for name, size in sizes.items()}

    def _row(self, row: protocol.Row) -> Row:
        slots = self.allocator.slots(self.allocator.pages(row.pages, "a row's pages"))
        return Row(slots, *map(number, row[1:], row._fields[1:]))

    def _pages(self, run: protocol.CachedRun) -> Sequence[CachedPage]:
        geometry, tokens = self._geometry, numbers(run.tokens, "a run's tokens")
        slots = self.allocator.slots(self.allocator.pages(run.pages, "a run's pages"))
        if not all(0 <= token < 256 for token in tokens):
            raise Malformed("tokens that no prompt has had: those are 0 to 255")
        if slots and len(tokens) - geometry.bigram < len(slots):
            raise Malformed(f"{len(tokens)} tokens for pages that hold {len(slots)}")
        return pages_of_node(
            bytes(tokens),
            slots,
            geometry.page_size,
            live=bool(run.live),
            full_locked=bool(run.locked),
            swa_locked=bool(run.swa_locked if geometry.hybrid else run.locked),
        )
