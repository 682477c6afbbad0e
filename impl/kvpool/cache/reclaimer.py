"""Getting pages back: from behind a window, from the tree, and from a released row."""

from kvpool.cache.actions import Actions, Kind
from kvpool.cache.pools import Pools
from kvpool.cache.prefixes import Prefixes
from kvpool.cache.request import Request
from kvpool.cache.results import PerPool
from kvpool.cache.rows import Rows
from kvpool.cache.window import Window


class Reclaimer:
    def __init__(
        self, pools: Pools, rows: Rows, prefixes: Prefixes, window: Window, actions: Actions
    ) -> None:
        self._pools = pools
        self._rows = rows
        self._prefixes = prefixes
        self._window = window
        self._actions = actions

    def make_room(self, batch: list[Request], demand: PerPool, interval: int | None) -> bool:
        """Free enough for `demand`, or change nothing and return False.

        Floors advance where they are `interval` behind (None for never), or all of them if the
        demand cannot be met otherwise. A warm cache leaves few pages free at any time, so waiving
        the interval merely to spare the tree would waive it at every step.
        """
        window, evictable = self._window, self._prefixes.evictable()
        if self._pools.can_cover(demand, evictable):
            advancing = [] if interval is None else window.due(batch, interval)
        else:
            stale_count = sum(len(window.stale(request, request.frontier)) for request in batch)
            if not self._pools.can_cover(demand, evictable, stale_count):
                return False
            advancing = batch
        for request in advancing:
            self.advance_floor(request, request.frontier)
        self.evict_for(demand)
        return True

    def advance_floor(self, request: Request, frontier: int) -> None:
        if stale := self._window.stale(request, frontier):
            slots = self._rows.view(request, stale.start, stale.stop)
            self._actions.free(Kind.SWA_ONLY, slots, stale.start)
            self._actions.drain()
            request.floor = stale.stop

    def evict_for(self, demand: PerPool) -> None:
        if any(shortfall := self._pools.shortfall(demand)):
            self.evict(shortfall)

    def evict(self, amounts: PerPool) -> PerPool:
        freed = self._prefixes.evict(amounts)
        self._actions.drain()
        return freed

    def trim(self, request: Request) -> None:
        """Release the whole pages past the committed length. They all have their peers."""
        start = request.committed + -request.committed % self._pools.page_size
        if start < request.allocated:
            self._actions.free(Kind.BOTH, self._rows.view(request, start, request.allocated), start)
            self._actions.drain()
            request.allocated = start

    def free_kv_row(self, request: Request) -> None:
        """Release all that the request owns, split where its peers are gone."""
        for start, end, has_peers in request.own_stretches(request.allocated):
            # With one pool, a position without a peer has no slot left at all.
            if has_peers or not self._pools.all_swa:
                kind = Kind.BOTH if has_peers else Kind.FULL_ONLY
                self._actions.free(kind, self._rows.view(request, start, end), start)
        self._actions.drain()
