"""Acts as a legal scheduler, from the oracle's state. It knows no target and no bug.

Several requests run at once, over three distinct tokens so that prefixes collide, in pools that
hold few of them. Lengths are aimed at the edges of pages and of the window.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, takewhile

from kvcheck.layers.cache.feature_generator import FeatureGenerator
from kvcheck.lockstep.choices import Choices
from kvcheck.lockstep.generator import Generator, Propose, Proposer
from kvcheck.model.configuration import Configuration
from kvoracle import Feature, Geometry, Variant
from kvoracle.cache import commands as c
from kvoracle.cache.state import CacheState, Request
from kvoracle.commands import Command, Growth
from kvoracle.tokens import Tokens, stretches

_TOKENS = (0, 0, 0, 1, 2)
_SPARE_PAGES = (1, 2, 4, 6, 8, 10, 12, 16, 20, 28)
_SERVED_WINDOWS = (128, 512, 1024, 4096)
_REQUEST_LIMITS = (1, 2, 2, 3, 3, 4, 6)
_MOST_RETRACTED = 8  # In a long sequence they would pile up.


def draw_geometry(configuration: Configuration, choices: Choices) -> Geometry:
    """The window is below, at or above a page, with any remainder."""
    variant, size = configuration.variant, configuration.page_size
    remainder = choices.one_of((choices.below(size), choices.below(size), 0, size - 1))
    whole_pages = choices.between(1, 6) if size == 1 else choices.one_of((0, 1, 1, 2, 3))
    sizes = configuration.sizes
    if sizes.is_large:
        whole_pages = choices.one_of(_SERVED_WINDOWS) // size
    window = sizes.window or whole_pages * size + remainder or size
    window = 0 if variant is Variant.SINGLE else window
    window_pages = -(-window // size)
    pages = sizes.pages or 2 * window_pages + choices.one_of(_SPARE_PAGES)
    swa_pages = 0
    if variant is Variant.HYBRID:
        swa_pages = sizes.swa_pages or choices.between(min(window_pages, pages) + 1, pages + 1)
    features = configuration.features
    if not configuration.forces_features:  # Over a third of the sequences have none.
        features = tuple(f for f in features if choices.one_in(2)) if choices.below(3) else ()
        features += configuration.sure_features
    geometry = Geometry(variant, size, pages, swa_pages, window)
    return with_features(
        geometry, features, choices.one_of((pages, pages, 2 * pages, pages // 2 + 1, 2))
    )


def with_features(geometry: Geometry, features: tuple[Feature, ...], host_pages: int) -> Geometry:
    host_pages = host_pages if Feature.HOST in features else 0
    return replace(
        geometry,
        host_pages=host_pages,
        host_swa_pages=-(-host_pages * geometry.swa_pages // geometry.pages),
        bigram=Feature.BIGRAM in features,
        overlap=Feature.OVERLAP in features,
        streaming=Feature.STREAMING in features,
    )


class CacheGenerator(Generator):
    def __init__(self, state: CacheState) -> None:
        self._state = state
        self._scale = state.geometry.row_count // 8  # Large pools get large crowds.
        self._features = FeatureGenerator(state, self._new_name, self._new_tokens)

    def proposers(self) -> list[Proposer]:
        table: list[tuple[type[Command], int, Propose]] = [
            (c.Admit, 8 * self._scale, lambda choices: self._admit(c.Admit, choices)),
            (c.AdmitShielded, 2, lambda choices: self._admit(c.AdmitShielded, choices)),
            (c.Readmit, 3, self._readmit),
            (c.Prefill, 12, self._prefill),
            (c.Preallocate, 2, self._features.on_one(c.Preallocate, lambda request: True)),
            (c.Decode, 14, self._decode),
            (c.Reserve, 2, self._reserve),
            (c.Commit, 6, self._commit),
            (c.Checkpoint, 6, self._checkpoint),
            (c.Finish, 4, self._features.on_one(c.Finish, lambda request: True)),
            (c.Abort, 1, self._abort),
            (c.Retract, 1, self._retract),
            (c.UnlockSwa, 8, self._unlock_swa),
            (c.Evict, 4, self._evict),
            (c.Flush, 4, self._flush),
            (c.BeginGroup, 12, self._begin_group),
            (c.EndGroup, 4, lambda choices: c.EndGroup()),
        ]
        needed = (c.Admit, c.Prefill, c.Checkpoint, c.Finish, c.Abort, c.EndGroup)
        own = [
            Proposer(kind, weight, propose, kind not in needed) for kind, weight, propose in table
        ]
        return own + self._features.proposers()

    def drain(self) -> Iterator[Command]:
        state = self._state
        yield from self._features.wind_down()
        for name in list(state.requests):
            # Whichever of these the request's state allows.
            yield from (c.Finish(name), c.Checkpoint(name), c.Abort(name))
        yield c.EndGroup()
        yield from self._features.wind_down()  # An insert may have started a copy.
        if state.host and state.host.table and self._names_used % 2:  # Half of the time.
            yield c.Flush()
        if state.table:
            yield c.Evict(full=len(state.table) * state.page_size)
        if state.host and state.host.table:
            yield c.EvictHost(full=len(state.host.table) * state.page_size)

    def _admit(self, kind: type[c.Admit], choices: Choices) -> Command | None:
        state = self._state
        if len(state.requests) >= choices.one_of(_REQUEST_LIMITS) * state.geometry.row_count / 6:
            return None
        if state.host and state.host.table and choices.one_in(4):
            return kind(self._new_name(), self._features.crowding_prompt(choices))
        known = [request.tokens for request in state.requests.values()]
        known += heapq.nsmallest(4, state.table, key=lambda key: (-len(key), key))
        known += heapq.nlargest(2, state.host.table) if state.host else ()
        base = choices.one_of(known) if known and not choices.one_in(6) else b""
        prompt = base[: self._length(choices)] if choices.one_in(3) else base
        beyond = choices.one_of((0, 1, self._length(choices), self._length(choices) - len(prompt)))
        prompt += bytes([choices.one_of(_TOKENS)]) * max(beyond, not prompt)
        prompt = prompt[: state.geometry.pages * state.page_size + choices.one_of((0, 0, 1))]
        return kind(self._new_name(), stretches(prompt))

    def _new_tokens(self, choices: Choices) -> bytes:
        return bytes([choices.one_of(_TOKENS)]) * (
            1 if choices.one_in(3) else self._length(choices)
        )

    def _retract(self, choices: Choices) -> Command | None:
        has_room = len(self._state.retracted) < _MOST_RETRACTED
        return self._features.on_one(c.Retract, lambda request: True)(choices) if has_room else None

    def _readmit(self, choices: Choices) -> Command | None:
        waiting = list(self._state.retracted)
        return c.Readmit(choices.one_of(waiting)) if waiting else None

    def _prefill(self, choices: Choices) -> Command | None:
        batch = []
        for name in self._batch(lambda request: request.prompt_left > 0, choices):
            request = self._state.requests[name]
            chunk = self._length(choices) if choices.one_in(3) else request.prompt_left
            batch.append(Growth(name, min(chunk, request.prompt_left)))
        return self._seldom_refused(c.Prefill(tuple(batch)), choices)

    def _decode(self, choices: Choices) -> Command | None:
        names = self._batch(lambda request: not request.prompt_left, choices)
        batch = tuple(c.NextToken(name, choices.one_of(_TOKENS)) for name in names)
        return self._seldom_refused(c.Decode(batch), choices)

    def _reserve(self, choices: Choices) -> Command | None:
        names = self._batch(lambda request: not request.prompt_left, choices)
        size, window = self._state.page_size, self._state.geometry.window
        # Accepting many at once is also how a short sequence gets a window past the prompt.
        drafts = choices.one_of((choices.between(1, 2 * size + 1), window + size))
        return self._seldom_refused(c.Reserve(drafts, tuple(names)), choices)

    def _commit(self, choices: Choices) -> Command | None:
        for name in self._batch(lambda request: request.drafted > request.row.committed, choices):
            request = self._state.requests[name]
            drafts = request.drafted - request.row.committed
            accepted = choices.one_of((choices.between(1, drafts), drafts))
            return c.Commit(name, (Tokens(choices.one_of(_TOKENS), accepted),))
        return None

    def _checkpoint(self, choices: Choices) -> Command | None:
        """Mostly where there is a new page to cache."""
        size, anyone = self._state.page_size, choices.one_in(3)
        names = self._batch(lambda r: anyone or r.row.committed - r.row.protected >= size, choices)
        return c.Checkpoint(names[0]) if names else None

    def _unlock_swa(self, choices: Choices) -> Command | None:
        """Mostly where there is a lock to drop."""
        anyone = choices.one_in(8)
        names = self._batch(lambda request: anyone or request.row.protected > 0, choices)
        return c.UnlockSwa(names[0]) if names else None

    def _abort(self, choices: Choices) -> Command | None:
        """Mostly a request that can get no further."""
        state, anyone = self._state, choices.one_in(2)
        names = choices.some_of(list(state.requests), len(state.requests))
        stuck = (name for name in names if not c.Prefill((Growth(name, 1 << 30),)).fits(state))
        return next((c.Abort(name) for name in (names if anyone else stuck)), None)

    def _evict(self, choices: Choices) -> Command | None:
        state = self._state
        if not any(state.evictable()) and not choices.one_in(8):
            return None
        # Large pools would never fill if each eviction took as large a share of them.
        most = (pages * state.page_size // self._scale + 1 for pages in state.evictable())
        full, swa = (choices.between(1, tokens) for tokens in most)
        if state.geometry.variant is Variant.SINGLE:
            return c.Evict(full)
        # Mostly the SWA pool alone, which is what makes tombstones.
        return choices.one_of((c.Evict(0, swa), c.Evict(0, 1), c.Evict(full), c.Evict(full, swa)))

    def _begin_group(self, choices: Choices) -> Command | None:
        """Mostly where an insert would meet a tombstone, and so free on both sides."""
        state, anyone = self._state, choices.one_in(12)

        def meets_a_tombstone(request: Request) -> bool:
            size, row = state.page_size, request.row
            ends = range(row.protected + size + state.shift, row.committed + 1 + state.shift, size)
            own = takewhile(bool, (state.table.get(request.tokens[:end]) for end in ends))
            return any(page and not page.live for page in own)

        oldest = islice(state.requests.values(), 8)  # All of them, unless the pools are large.
        is_due = any(anyone or meets_a_tombstone(request) for request in oldest)
        return c.BeginGroup() if is_due else None

    def _flush(self, choices: Choices) -> Command | None:
        state = self._state
        return c.Flush() if state.table or (state.host and state.host.table) else None

    def _batch(self, ready: Callable[[Request], bool], choices: Choices) -> list[str]:
        names = [
            name
            for name, request in self._state.requests.items()
            if ready(request) and not request.ending
        ]
        return choices.some_of(names, choices.one_of((1, 2, len(names))))

    def _seldom_refused(self, command: c.Allocation, choices: Choices) -> Command | None:
        return command if command.fits(self._state) or choices.one_in(4) else None

    def _length(self, choices: Choices) -> int:
        """Some pages and windows, give or take a token, or anywhere in the next page."""
        size, window = self._state.page_size, self._state.geometry.window
        edge = choices.one_of((1, 0, 2, 3, 4)) * size + choices.one_of((0, 1, 1, 2)) * window
        return max(1, edge + choices.one_of((0, 1, -1, choices.below(size))))
