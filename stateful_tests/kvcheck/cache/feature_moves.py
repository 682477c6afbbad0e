"""The scheduler's further commands where a geometry has a host tier, overlap or streaming."""

from collections.abc import Callable, Iterator

from kvcheck.generator import Move
from kvcheck.picks import Picks
from kvoracle.cache import commands as c
from kvoracle.cache.state import CacheState, Request
from kvoracle.commands import Command

_MOST_COPIES = 3


class FeatureMoves:
    def __init__(
        self, state: CacheState, new_name: Callable[[], str], new_tokens: Callable[[Picks], bytes]
    ) -> None:
        self._state = state
        self._new_name = new_name
        self._new_tokens = new_tokens

    def moves(self) -> list[Move]:
        return [
            Move(c.Retire, 20, lambda picks: c.Retire(), optional=False),
            Move(c.Resume, 8, self._resume),
            Move(c.Trim, 2, self._on(c.Trim, lambda r: len(r.row.slots) > r.row.committed)),
            Move(c.AbortTurn, 8, self._abort_turn),
            Move(c.BackUp, 8, self._back_up),
            Move(
                c.WriteBack,
                4,
                lambda picks: c.WriteBack(self._new_name()) if self._may_copy() else None,
            ),
            Move(c.LoadBack, 14, self._load_back),
            Move(c.Acknowledge, 14, self._acknowledge, optional=False),
            Move(c.EvictHost, 1, self._evict_host),
        ]

    def wind_down(self) -> Iterator[Command]:
        """Until nothing is in flight."""
        yield from [c.Retire()] * len(self._state.flights)
        yield from map(c.Acknowledge, list(self._state.copies))

    def crowding_prompt(self, picks: Picks) -> tuple[c.Tokens, ...]:
        """It pushes out what is cached, and then stands in the way of a load-back."""
        state = self._state
        pools = state.pools.full, state.pools.swa
        room = min(p.free_count() + n for p, n in zip(pools, state.evictable(), strict=True))
        return (c.Tokens(picks.between(1, 3), max(1, (room - picks.below(2)) * state.page_size)),)

    def _resume(self, picks: Picks) -> Command | None:
        name = self._request(lambda request: not request.prompt_left, picks)
        return c.Resume(name, c.stretches(self._new_tokens(picks))) if name else None

    def _abort_turn(self, picks: Picks) -> Command | None:
        """Mostly once the window has moved."""
        anyone, window = picks.one_in(6), self._state.geometry.window

        def ready(request: Request) -> bool:
            start = request.turn_start
            return start > 0 and (anyone or request.row.floor > max(0, start - window))

        return self._on(c.AbortTurn, ready)(picks)

    def _on(
        self, kind: Callable[[str], Command], ready: Callable[[Request], bool]
    ) -> Callable[[Picks], Command | None]:
        return lambda picks: kind(name) if (name := self._request(ready, picks)) else None

    def _request(self, ready: Callable[[Request], bool], picks: Picks) -> str | None:
        names = [name for name, request in self._state.requests.items() if ready(request)]
        return picks.one_of(names) if names else None

    def _back_up(self, picks: Picks) -> Command | None:
        assert self._state.host is not None
        key = self._key_to_copy(self._state, self._state.host, picks)
        return c.BackUp(self._new_name(), c.stretches(key)) if key else None

    def _load_back(self, picks: Picks) -> Command | None:
        assert self._state.host is not None
        key = self._key_to_copy(self._state.host, self._state, picks)
        return c.LoadBack(self._new_name(), c.stretches(key + b"\0")) if key else None

    def _key_to_copy(self, source: CacheState, target: CacheState, picks: Picks) -> bytes | None:
        """Mostly one that the target lacks."""
        anything = picks.one_in(8)
        keys = sorted(key for key in source.table if anything or not target.is_live(key))
        if picks.one_in(2):  # Where it has the full pages, and lacks only the peers.
            keys = [key for key in keys if key in target.table] or keys
        elif picks.one_in(2):  # Where it needs the most room.
            keys = sorted(keys, key=len)[-1:]
        return picks.one_of(keys) if keys and self._may_copy() else None

    def _may_copy(self) -> bool:
        return len(self._state.copies) < _MOST_COPIES

    def _acknowledge(self, picks: Picks) -> Command | None:
        copies = list(self._state.copies)
        return c.Acknowledge(picks.one_of(copies)) if copies else None

    def _evict_host(self, picks: Picks) -> Command | None:
        host = self._state.host
        if host is None or not host.table:
            return None
        full, swa = (picks.between(1, pages * host.page_size + 1) for pages in host.evictable())
        return (
            c.EvictHost(0, swa) if host.geometry.hybrid and picks.one_in(2) else c.EvictHost(full)
        )
