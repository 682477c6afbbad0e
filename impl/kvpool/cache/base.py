"""The calls that a scheduler makes. Each checks all of its arguments before it changes anything."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from kvpool.arguments import as_count, as_flag
from kvpool.base import Allocator
from kvpool.cache.actions import Actions
from kvpool.cache.flights import Flights
from kvpool.cache.pools import Pools
from kvpool.cache.prefixes import Prefixes
from kvpool.cache.reclaimer import Reclaimer
from kvpool.cache.request import Request
from kvpool.cache.results import CachedRun, PerPool, Preallocation, Sizes
from kvpool.cache.roster import Roster, check_one_each, chunk_ends
from kvpool.cache.rows import Rows
from kvpool.cache.tokens import as_tokens
from kvpool.cache.window import Window


class Cache(ABC):
    """What `RadixCache` and `ChunkCache` offer.

    A method that allocates evicts what it needs and returns new int64 full slots. If a pool cannot
    cover the whole batch it returns None, and nothing has changed.
    """

    _prefill_interval: int | None

    def __init__(
        self,
        allocator: Allocator,
        *,
        row_count: int,
        row_length: int,
        window: int | None = None,
        eviction_interval: int = 128,
        overlap: bool = False,
    ) -> None:
        self._pools = Pools(allocator)
        self.allocator = allocator
        window_size = self._pools.checked_window(window)
        self._interval = as_count("eviction_interval", eviction_interval, minimum=1)
        row_count = as_count("row_count", row_count, minimum=1)
        row_length = as_count("row_length", row_length, minimum=1)
        self._roster = Roster(row_count, row_length)
        self._flights = Flights(overlap=as_flag("overlap", overlap))
        self._rows = Rows(allocator, row_count, row_length)
        self._actions = Actions(allocator)
        self._prefixes = self._new_prefixes(window_size)
        # Full attention is a window that nothing in a row ever leaves.
        reach = window_size or row_length
        self._window = Window(reach, self._margin(reach), allocator.page_size)
        self._reclaimer = Reclaimer(
            self._pools, self._rows, self._prefixes, self._window, self._actions
        )

    @property
    def row_table(self) -> Tensor:
        """int32 full slots by row and position, for attention to read. Its storage never moves."""
        return self._rows.table

    @property
    def free_row_count(self) -> int:
        return self._roster.row_count - len(self._roster.running)

    def match_length(self, prompt: Iterable[int]) -> int:
        """Return how much of `prompt` `admit` would find cached. Changes nothing."""
        return self._prefixes.match_length(as_tokens("prompt", prompt))

    def admit(self, prompt: Iterable[int], *, shielded: bool = False) -> Request:
        """Take a row and lock the longest usable cached prefix, short of the last token.

        Window eviction spares the prompt of a shielded request.
        """
        tokens = as_tokens("prompt", prompt)
        self._prefixes.check(tokens)
        shield = len(tokens) + -len(tokens) % self.allocator.page_size if shielded else 0
        request = self._roster.enter(tokens, shield)
        self._prefixes.attach(request)
        request.matched = request.committed = request.allocated = request.protected
        return request

    def prefill(
        self, requests: Iterable[Request], token_counts: Iterable[int] | None = None
    ) -> Tensor | None:
        """Commit that many more tokens of each prompt, or the rest. Returns their slots."""
        batch = self._roster.as_batch(requests)
        lengths = chunk_ends(batch, token_counts)
        self._pools.check_no_group("prefill")
        if not batch:
            return torch.empty(0, dtype=torch.int64, device=self.allocator.device)
        # A resumed request may still have reserved slots, which come first.
        growing = {r: end for r, end in zip(batch, lengths, strict=True) if end > r.allocated}
        has_reserved = any(request.allocated > request.committed for request in batch)
        demand = self._pools.demand([*growing], [*growing.values()])
        if not self._reclaimer.make_room(batch, demand, self._prefill_interval):
            return None
        slots = self._rows.extend([*growing], [*growing.values()]) if growing else None
        if slots is None or has_reserved:
            slots = self._rows.gather(batch, lengths)
        self._flights.launch(batch)
        for request, length in zip(batch, lengths, strict=True):
            request.committed = length
        return slots

    def preallocate(self, request: Request) -> Preallocation | None:
        """Commit all of a new request's prompt, whose KV is computed elsewhere.

        On a hybrid only the tail gets peers, and a match that ends before it is SWA-unlocked.
        """
        self._roster.check_running(request)
        if request.committed != request.matched:
            raise ValueError("preallocate needs a request that has been admitted and no more")
        self._pools.check_no_group("preallocate")
        start, end = request.committed, request.prompt_length
        tail_start = self._tail_start(request)
        peerless_count = max(0, tail_start - start)
        unlocks = 0 < start <= tail_start
        demand = self._pools.demand([request], [end], peerless_count)
        spare_peer_count = self._prefixes.sole_peer_count(request) if unlocks else 0
        if not self._pools.can_cover(demand, self._prefixes.evictable(), spare_peer_count):
            return None
        if unlocks:
            self._unlock_swa(request)
        self._reclaimer.evict_for(demand)
        slots = self._rows.extend([request], [end], peerless_count)
        request.committed = end
        if peerless_count:
            request.floor = tail_start
        return Preallocation(slots, start, start + peerless_count)

    def decode(self, requests: Iterable[Request], tokens: Iterable[int]) -> Tensor | None:
        """Commit one token to each request, in a reserved slot if it has one. Returns the slots."""
        batch = self._roster.as_decoding_batch(requests, 1)
        new_tokens = as_tokens("tokens", tokens)
        check_one_each("tokens", len(new_tokens), batch)
        self._pools.check_no_group("decode")
        growing = [request for request in batch if request.allocated == request.committed]
        demand = self._pools.demand(growing, [request.allocated + 1 for request in growing])
        if not self._reclaimer.make_room(batch, demand, self._interval):
            return None
        slots = self._rows.append(growing) if growing else None
        if slots is None or len(growing) < len(batch):
            slots = self._rows.next_slots(batch, 1).view(-1)
        self._flights.launch(batch)
        for request, token in zip(batch, new_tokens, strict=True):
            request.tokens.append(token)
            request.committed += 1
        return slots

    def reserve(self, requests: Iterable[Request], token_count: int) -> Tensor | None:
        """Return `token_count` slots past each committed length, for drafts: one row a request."""
        token_count = as_count("token_count", token_count, minimum=1)
        batch = self._roster.as_decoding_batch(requests, token_count)
        self._pools.check_no_group("reserve")
        growing = [r for r in batch if r.allocated < r.committed + token_count]
        lengths = [request.committed + token_count for request in growing]
        demand = self._pools.demand(growing, lengths)
        if not self._reclaimer.make_room(batch, demand, self._interval):
            return None
        if growing:
            self._rows.extend(growing, lengths)
        self._flights.launch(batch)
        return self._rows.next_slots(batch, token_count)

    def commit(self, request: Request, tokens: Iterable[int]) -> None:
        """Accept drafts into the first reserved slots. The others stay reserved."""
        self._roster.check_idle(request, "commit")
        if request.prompt_left:
            raise ValueError(f"cannot commit with {request.prompt_left} prompt token(s) to prefill")
        accepted = as_tokens("tokens", tokens)
        if len(accepted) > (reserved := request.allocated - request.committed):
            raise ValueError(f"cannot commit {len(accepted)} token(s) with {reserved} reserved")
        request.tokens.extend(accepted)
        request.committed += len(accepted)

    def checkpoint(self, request: Request) -> None:
        """Cache what a running request has committed. Its row may name other slots afterwards."""
        self._roster.check_idle(request, "checkpoint")
        # With one pool this would break the prefix that is about to be cached.
        if self._pools.hybrid:
            self._reclaimer.advance_floor(request, self._prompt_frontier(request.committed))
        self._prefixes.adopt(request, keeps_running=True)
        request.swa_unlocked = False

    def can_unlock_swa(self, request: Request) -> bool:
        """Tell whether `unlock_swa` is allowed now."""
        self._roster.check_running(request)
        is_ready = not request.swa_unlocked and not request.queries_in_flight
        return is_ready and self._window.has_left_prefix(request)

    def unlock_swa(self, request: Request) -> None:
        """Make the peers of the locked prefix evictable, once the window has left that prefix."""
        self._roster.check_idle(request, "unlock_swa")
        if self.can_unlock_swa(request):
            self._unlock_swa(request)
        elif request.swa_unlocked:
            raise ValueError("the request's SWA lock has already been dropped")
        else:
            raise ValueError("too early to unlock: the request still attends to its cached prefix")

    def resume(self, request: Request, tokens: Iterable[int]) -> None:
        """Begin another turn in the same row: `tokens` follow all that it has, to be prefilled."""
        self._roster.check_idle(request, "resume")
        new_tokens = as_tokens("tokens", tokens)
        self._roster.as_decoding_batch([request], len(new_tokens))
        if not new_tokens:
            raise ValueError("a turn needs at least 1 token")
        request.turn_start = request.committed
        request.tokens.extend(new_tokens)
        request.prompt_length = len(request.tokens)

    def trim(self, request: Request) -> None:
        """Give back the pages that hold only rejected drafts."""
        self._roster.check_idle(request, "trim")
        self._reclaimer.trim(request)

    def abort_turn(self, request: Request) -> list[int] | None:
        """Go back to where the last `resume` found the request.

        If its window there is gone, or the turn has been cached, the request is released instead,
        and the tokens before the turn are returned, to be admitted again.
        """
        self._roster.check_idle(request, "abort_turn")
        if not (start := request.turn_start):
            raise ValueError("the request has no turn to abort: it was not resumed")
        is_cached = start < self._prefixes.tokens_held(request)
        if is_cached or not self._window.can_go_back(request, start):
            return self.retract(request)[:start]
        del request.tokens[start:]
        request.committed = request.prompt_length = start
        request.turn_start = 0
        self._reclaimer.trim(request)
        return None

    def finish(self, request: Request) -> None:
        """Cache what the request has committed, and release it, once its steps have retired."""
        self._leave(request, inserts=True)

    def abort(self, request: Request) -> None:
        """As `finish`, without caching any more of it."""
        self._leave(request, inserts=False)

    def retract(self, request: Request) -> list[int]:
        """Release it now. Returns the prompt and the committed output, to be admitted again."""
        self._roster.check_idle(request, "retract")
        self.abort(request)
        return request.tokens.tolist()

    def retire(self) -> list[Request]:
        """With overlap: the oldest step has run. Returns the requests that this releases."""
        leaving = [request for request in self._flights.retire() if not request.running]
        for request in leaving:
            self._release(request)
        return leaving

    def evict(self, full_tokens: int = 0, swa_tokens: int = 0) -> PerPool:
        """Free at least that much of each pool, or all that is unlocked. Returns what it freed."""
        amounts = as_count("full_tokens", full_tokens), as_count("swa_tokens", swa_tokens)
        return self._pools.for_caller(self._reclaimer.evict(self._pools.from_caller(*amounts)))

    def flush(self) -> None:
        """Drop all that is cached."""
        if running_count := len(self._roster.running):
            raise RuntimeError(f"cannot flush with {running_count} request(s) running")
        self._reclaimer.evict(self._prefixes.evictable())

    def sizes(self) -> Sizes:
        counts = self._pools.available(), self._prefixes.evictable(), self._prefixes.protected()
        return Sizes(*map(self._pools.for_caller, counts))

    def slots(self, request: Request) -> Tensor:
        """Return a view of the request's row, up to its allocated length."""
        self._roster.check_running(request)
        return self._rows.view(request, 0, request.allocated)

    def cached_runs(self, along: Iterable[int] | None = None) -> Iterator[CachedRun]:
        """Yield what is cached, depth first, for inspection. Write to none of it.

        With `along`, only the runs that begin as those tokens go on.
        """
        return self._prefixes.runs(None if along is None else as_tokens("along", along))

    @abstractmethod
    def _margin(self, window: int) -> int:
        """Return how many positions behind a frontier keep their peers."""

    @abstractmethod
    def _new_prefixes(self, window: int) -> Prefixes: ...

    def _prompt_frontier(self, length: int) -> int:
        """Return the frontier for the floor of a prompt that long, once it is all committed."""
        return length

    def _tail_start(self, request: Request) -> int:
        if request.shield or not self._pools.hybrid:
            return 0
        return self._window.floor_at(self._prompt_frontier(request.prompt_length))

    def _unlock_swa(self, request: Request) -> None:
        self._prefixes.unlock_swa(request)
        request.swa_unlocked = True

    def _leave(self, request: Request, *, inserts: bool) -> None:
        self._roster.check_running(request)
        request.running, request.inserts_on_leaving = False, inserts
        if not request.queries_in_flight:
            self._release(request)

    def _release(self, request: Request) -> None:
        if request.inserts_on_leaving:
            self._prefixes.adopt(request, keeps_running=False)
        self._reclaimer.free_kv_row(request)
        self._prefixes.detach(request)
        self._roster.leave(request)
