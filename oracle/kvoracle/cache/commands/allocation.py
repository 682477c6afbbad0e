"""Rows grow: by a chunk of the prompt, by a token, or by drafts.

- A cache evicts as it sees fit, and may refuse. A refusal changes no row.
- A refusal is waste if the demand fits in what is free or unlocked.
- With overlap, a launch stays in flight until `retire`, and at most two are in flight.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvoracle import properties
from kvoracle.cache.commands.base import CacheCommand, OnRequest, require_tokens
from kvoracle.cache.effect import Effect, Protected, RowChange
from kvoracle.cache.snapshot import Answers, CacheSnapshot
from kvoracle.cache.state import CacheState, SwaLock, Table
from kvoracle.commands import Growth
from kvoracle.geometry import Geometry
from kvoracle.legality import require
from kvoracle.properties import Violation
from kvoracle.tokens import Tokens, spell


class NextToken(NamedTuple):
    request: str
    token: int


class Allocation(CacheCommand):
    allowed_in_group = False

    def spans(self, state: CacheState) -> dict[str, range]:
        """The positions that it must give slots to, by request."""
        raise NotImplementedError

    def demand(self, state: CacheState) -> int:
        return sum(state.pages_to_reach(name, s.stop) for name, s in self.spans(state).items())

    def fits(self, state: CacheState) -> bool:
        """Whether the demand fits once everything unlocked has been evicted."""
        (full, swa), stale = state.evictable(), sum(map(state.stale_pages, self.names))
        full_room = state.pools.full.free_count() + full + (0 if state.geometry.hybrid else stale)
        return self.demand(state) <= min(full_room, state.pools.swa.free_count() + swa + stale)

    def judge_refusal(self, state: CacheState) -> Iterator[Violation]:
        if self.fits(state):
            demand = f"{self.demand(state)} pages, all free or unlocked"
            yield properties.RefusalNeedless([(demand, "granted", "refused")])

    def refusal(self) -> Effect:
        """In place of `apply`."""
        return Effect(refused=True)


class Launch(Allocation):
    """An allocation for a step of the model."""

    overlaps = True

    def require(self, state: CacheState) -> None:
        require(len(state.steps_in_flight) < 2, "2 steps are in flight")

    def launch(self, state: CacheState) -> dict[str, range]:
        spans = self.spans(state)
        for name in spans:
            state.requests[name].started = True
        if state.geometry.overlap:
            state.steps_in_flight.append({name: span.start for name, span in spans.items()})
        return spans


@dataclass(frozen=True)
class Prefill(Launch):
    """Compute that many more tokens of each prompt, or as many as are left."""

    verb = "prefill"
    batch: tuple[Growth, ...]

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.batch]

    def spans(self, state: CacheState) -> dict[str, range]:
        return {
            name: state.requests[name].next_positions(min(count, state.requests[name].prompt_left))
            for name, count in self.batch
        }

    def require(self, state: CacheState) -> None:
        super().require(state)
        requests = self.require_running(state)
        require(all(tokens > 0 for _, tokens in self.batch), "a chunk is empty")
        require(all(request.prompt_left for request in requests), "its prompt is done")

    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        spans = self.launch(state).items()
        return Effect({name: RowChange(s.stop, s, first_query=s.start) for name, s in spans})


class Preallocate(OnRequest, Allocation):
    """Receive a whole prompt that was computed elsewhere, with peers for its tail alone.

    The cache may match anew, no further than where that tail starts, and drop the SWA lock.
    """

    verb = "preallocate"

    @classmethod
    def applies(cls, geometry: Geometry) -> bool:
        return geometry.hybrid

    def spans(self, state: CacheState) -> dict[str, range]:
        request = state.requests[self.request]
        return {self.request: request.next_positions(request.prompt_left)}

    def demand(self, state: CacheState) -> int:
        """The whole prompt, since it may give up its match."""
        return state.geometry.pages_for(self.spans(state)[self.request].stop)

    def require(self, state: CacheState) -> None:
        (request,) = self.require_running(state)
        require(not request.started, "it already has slots")

    def refusal(self) -> Effect:
        return replace(super().refusal(), unlocks=True)

    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        request, span = state.requests[self.request], self.spans(state)[self.request]
        request.started, request.swa_lock = True, SwaLock.EITHER
        change = RowChange(span.stop, span, protected=Protected.MAY_MOVE, refills=True)
        return Effect({self.request: change}, unlocks=True)

    def due_answers(self, state: CacheState, effect: Effect, before: Table) -> Answers:
        if effect.refused:
            return Answers()
        start = effect.rows[self.request].filled.start
        peerless = state.peerless(state.requests[self.request].row)
        peers_from = max(start, peerless.stop) if peerless else start
        return Answers(slots=filled_slots(state, effect), starts=(start, peers_from))


@dataclass(frozen=True)
class Decode(Launch):
    """Append a token to each request."""

    verb = "decode"
    batch: tuple[NextToken, ...]

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.batch]

    def spans(self, state: CacheState) -> dict[str, range]:
        return {name: state.requests[name].next_positions(1) for name in self.names}

    def require(self, state: CacheState) -> None:
        super().require(state)
        requests = self.require_prefilled(state, wholly=True)
        require_tokens(tuple(Tokens(token, 1) for _, token in self.batch), len(self.batch))
        require(all(map(state.room_in_row, requests)), "its row is full")

    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        for name, token in self.batch:
            state.requests[name].tokens += bytes([token])
        return Effect({name: RowChange(s.stop, s) for name, s in self.launch(state).items()})


@dataclass(frozen=True)
class Reserve(Launch):
    """Allocate past the committed length, and fill that with drafts.

    The cache may reserve twice as far, for the step after, and on to the end of a page.
    """

    verb = "reserve"
    drafts: int
    requests: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return list(self.requests)

    def spans(self, state: CacheState) -> dict[str, range]:
        return {name: state.requests[name].next_positions(self.drafts) for name in self.requests}

    def demand(self, state: CacheState) -> int:
        spans = self.spans(state).items()
        return sum(state.pages_to_reach(name, span.stop + self.drafts) for name, span in spans)

    def require(self, state: CacheState) -> None:
        super().require(state)
        room = min(map(state.room_in_row, self.require_prefilled(state, wholly=True)))
        require(0 < 2 * self.drafts <= room - state.page_size, "the drafts do not fit its row")

    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        spans = self.launch(state)
        for name, span in spans.items():
            state.requests[name].drafted = span.stop
        return Effect({name: RowChange(span.start, span) for name, span in spans.items()})

    def due_answers(self, state: CacheState, effect: Effect, before: Table) -> Answers:
        return Answers() if effect.refused else Answers(slots=filled_slots(state, effect))


@dataclass(frozen=True)
class Commit(OnRequest):
    """Accept these tokens in place of the first drafts."""

    verb = "commit"
    allowed_in_group = False
    accepted: tuple[Tokens, ...]

    def require(self, state: CacheState) -> None:
        (request,) = self.require_prefilled(state, wholly=True)
        require_tokens(self.accepted, request.drafted - request.row.committed)

    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        request = state.requests[self.request]
        request.tokens += spell(self.accepted)
        request.drafted = 0
        span = range(request.row.committed, len(request.tokens))
        return Effect({self.request: RowChange(span.stop, span, first_query=span.start)})


def filled_slots(state: CacheState, effect: Effect) -> list[int]:
    """The slots that the model is to write, in the batch's order."""
    rows = ((state.requests[name].row, change.filled) for name, change in effect.rows.items())
    return [row.slots[position] for row, filled in rows for position in filled]
