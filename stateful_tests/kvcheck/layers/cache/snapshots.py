"""Reads a cache after a command: all of it, or in a light step only what may have changed."""

from collections.abc import Mapping, Sequence

from kvcheck.layers.cache.engine import CacheEngine, HostActivity
from kvcheck.layers.cache.reading import forget_old_nodes
from kvoracle import AllocatorSnapshot
from kvoracle.cache import commands as c
from kvoracle.cache.snapshot import CachedPage, CacheSnapshot
from kvoracle.cache.state import CacheState

_SELDOM_CHANGE_THE_TREE = c.Allocation, c.Commit, c.BeginGroup, c.EndGroup, c.Retire


class SnapshotReader:
    def __init__(self, engine: CacheEngine, state: CacheState) -> None:
        self._engine, self._state = engine, state
        self._activity: HostActivity | None = None  # As last read, like the host's pools.
        self._host_pools = AllocatorSnapshot(())

    def read(self, only_of: c.CacheCommand | None) -> CacheSnapshot:
        """With `only_of`, what that command should leave alone is not read again."""
        engine, requests = self._engine, self._state.requests
        allocator = engine.allocator.snapshot(self._state.geometry.variant)[0]
        unnamed = requests.keys() - only_of.names if only_of else ()
        # The rows first, as an engine may learn its keys from them.
        rows, sizes = engine.rows({n: requests[n].row for n in unnamed}), engine.sizes()
        activity, earlier = engine.host_activity(), self._activity
        self._activity = activity and activity._replace(awaited=())
        # A copy locks and unlocks other paths than the command's own.
        local = only_of if activity == earlier else None
        some = self._changed_pages(local, sizes) if local else None
        if some is None:
            forget_old_nodes()
        pages, answers = engine.cached_pages() if some is None else some, engine.answers(unnamed)
        device = CacheSnapshot(allocator, pages, rows, sizes, answers, has_all_pages=some is None)
        if activity is None:
            return device
        pages = ()
        if not local:
            self._host_pools, pages = engine.host_contents(whole=only_of is None)
        host = CacheSnapshot(self._host_pools, pages, {}, activity.sizes, has_all_pages=not local)
        return device._replace(
            host=host,
            copies=activity.copies,
            awaited=activity.awaited,
            copy_policy=engine.copy_policy,
        )

    def _changed_pages(
        self, command: c.CacheCommand, sizes: Mapping[str, int]
    ) -> Sequence[CachedPage] | None:
        """Those on the command's own path, if they account for the sizes that the cache reports."""
        state = self._state
        pages: Sequence[CachedPage] | None = None
        if isinstance(command, _SELDOM_CHANGE_THE_TREE):
            pages = ()
        elif isinstance(command, c.Admit | c.Readmit):
            pages = self._engine.pages_along(command.arriving(state).tokens)
        elif isinstance(command, c.OnRequest):
            pages = self._engine.pages_along(state.requests[command.request].tokens)
        elif isinstance(command, c.OnCopy):
            pages = ()  # It was declined.
        if pages is None:
            return None
        due = state.tally_with(pages).sizes(state.page_size)
        told = {name: size for name, size in sizes.items() if name in due}
        return pages if len(told) > 1 and told.items() <= due.items() else None
