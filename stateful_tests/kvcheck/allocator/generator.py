"""Proposes allocator commands from the oracle's state. It knows no target and no bug.

A proposal is only likely to be legal: the oracle has the last word.
"""

from collections.abc import Callable
from itertools import groupby

from kvcheck.configuration import Configuration
from kvcheck.generator import Generator, Move, Proposer, name_for
from kvcheck.picks import Picks
from kvoracle import Geometry, Variant, legality
from kvoracle import commands as c
from kvoracle.pool import HELD, PENDING_REPEATABLE
from kvoracle.state import AllocatorState

PageTest = Callable[[int], bool]

_INDICES = (c.Indices.PLAIN, c.Indices.PLAIN, c.Indices.REUSED, c.Indices.VIEW)
_POOL_PAGES = (1, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 8, 10, 12, 16, 24)  # Small enough to run dry.
_BATCH_SIZES = (1, 1, 1, 2, 2, 3, 4, 9)


def draw_geometry(configuration: Configuration, picks: Picks) -> Geometry:
    pages = picks.one_of(_POOL_PAGES)
    hybrid = configuration.variant is Variant.HYBRID
    swa_pages = picks.between(max(1, pages // 3), pages + 2) if hybrid else 0
    return Geometry(configuration.variant, configuration.page_size, pages, swa_pages)


class AllocatorGenerator(Generator):
    def __init__(self, state: AllocatorState, offers: Callable[[type[c.Command]], bool]) -> None:
        self._state = state
        self._offers = offers
        self._names_used = 0

    def moves(self) -> list[Move]:
        table: list[tuple[type[c.Command], int, Proposer]] = [
            (c.Alloc, 8, self._alloc),
            (c.Extend, 8, self._extend),
            (c.Decode, 6, self._decode),
            (c.ExtendTail, 2, self._extend_tail),
            (c.AllocFull, 2, self._alloc_full),
            (c.Pair, 4, self._pair),
            (c.MovePeers, 6, self._move_peers),
            (c.BeginGroup, 3, lambda picks: c.BeginGroup()),
            (c.EndGroup, 5, self._end_group),
            (c.Translate, 1, self._translate),
            (c.Clear, 1, lambda picks: c.Clear() if picks.one_in(2) else None),
        ]
        for release in c.RELEASES:
            table.append(
                (release, 5 if release.shape is c.Shape.SET else 3, self._freeing(release))
            )
        for query in c.SIZE_QUERIES:
            table.append((query, 1, _always(query())))
        needed = (c.Alloc, c.Extend, c.EndGroup)
        return [
            Move(weight, self._seldom_short(propose), optional=kind not in needed)
            for kind, weight, propose in table
            if self._offers(kind)
        ]

    def propose_breach(self, picks: Picks) -> c.Command | None:
        """A free with some slots that are fine and some that may not be."""
        kind = picks.one_of([kind for kind in c.RELEASES if self._offers(kind)])
        good = self._freeable(kind)
        doubtful = self._stretches(picks.one_of([self._is_held, lambda page: True]))
        if not doubtful:
            return None
        spans = self._spans_for(kind, doubtful, picks)
        if kind.shape is c.Shape.SET and good and picks.one_in(2):
            spans += self._spans_for(kind, good, picks)
            spans = tuple(picks.some_of(spans, len(spans)))
        broken = legality.offenders(self._state, kind(spans))
        return kind(spans, picks.one_of(_INDICES), next(iter(broken))) if broken else None

    def _seldom_short(self, propose: Proposer) -> Proposer:
        """Or a dry pool would see little but refusals."""

        def thinned(picks: Picks) -> c.Command | None:
            command = propose(picks)
            short = command is not None and self._state.is_short(command)
            return None if short and not picks.one_in(3) else command

        return thinned

    def _alloc(self, picks: Picks) -> c.Command:
        tokens = self._page_count(picks) * self._state.page_size
        return c.Alloc(c.Growth(self._new_name(), tokens))

    def _alloc_full(self, picks: Picks) -> c.Command:
        return c.AllocFull(c.Growth(self._new_name(), self._token_count(0, picks)))

    def _extend(self, picks: Picks) -> c.Command:
        state, size = self._state, picks.one_of(_BATCH_SIZES)
        runs = picks.some_of(self._growable(), picks.between(0, size))
        runs += [self._new_name() for _ in range(size - len(runs))]
        batch = [
            c.Growth(run, self._token_count(state.length(run), picks, small=size > 1))
            for run in picks.some_of(runs, size)
        ]
        return c.Extend(tuple(batch), picks.one_of(_INDICES))

    def _decode(self, picks: Picks) -> c.Command | None:
        runs = self._growable()
        runs = picks.some_of(runs, picks.one_of((1, 2, len(runs), len(runs))))
        return c.Decode(tuple(runs), picks.one_of(_INDICES)) if runs else None

    def _extend_tail(self, picks: Picks) -> c.Command:
        state = self._state
        aligned = [run for run in self._growable() if state.length(run) % state.page_size == 0]
        run = picks.one_of(aligned) if aligned and picks.one_in(2) else self._new_name()
        tokens = self._token_count(0, picks)
        head = picks.between(0, tokens // state.page_size) * state.page_size
        return c.ExtendTail(c.Growth(run, tokens), tokens - head, picks.one_of(_INDICES))

    def _pair(self, picks: Picks) -> c.Command | None:
        if not (tombstones := self._tombstones()):
            return None
        offset = picks.below(self._state.page_size) if picks.one_in(2) else 0
        span = self._whole_pages(picks.one_of(tombstones), picks)
        return c.Pair(span, offset, picks.one_of(_INDICES))

    def _move_peers(self, picks: Picks) -> c.Command | None:
        state, tombstones = self._state, self._tombstones()
        if not tombstones:
            return None
        target = self._whole_pages(picks.one_of(tombstones), picks)
        length = target.stop - target.start
        sources = [
            c.Span(run, start, start + length)
            for run, first, stop in self._stretches(state.is_aligned)
            for start in range(first, stop - length + 1, state.page_size)
            if length % state.page_size == 0 or start + length == stop
        ]
        if not sources:
            return None
        return c.MovePeers(picks.one_of(sources), target, picks.one_of(_INDICES))

    def _end_group(self, picks: Picks) -> c.Command | None:
        if not self._state.in_group:
            return None
        if owed := legality.half_released(self._state):
            kind = picks.one_of((c.Free, c.FreeSwa))
            return kind(tuple(self._stretches(owed.__contains__)), picks.one_of(_INDICES))
        return c.EndGroup()

    def _translate(self, picks: Picks) -> c.Command | None:
        if not (held := self._stretches(self._is_held)):
            return None
        return c.Translate(_any_part(picks.one_of(held), picks), picks.one_of(_INDICES))

    def _freeing(self, kind: type[c.Release]) -> Proposer:
        def propose(picks: Picks) -> c.Command | None:
            if not (stretches := self._freeable(kind)):
                return None
            return kind(self._spans_for(kind, stretches, picks), picks.one_of(_INDICES))

        return propose

    def _freeable(self, kind: type[c.Release]) -> list[c.Span]:
        state, hybrid = self._state, self._state.geometry.hybrid
        if state.geometry.variant is Variant.PURE_SWA and kind.side is c.Side.FULL:
            return [c.Span(name, 0, run.length) for name, run in state.runs.items()]
        forgiving = kind.shape is c.Shape.SET and state.page_size > 1
        repeatable = forgiving and kind.side is not c.Side.SWA
        states = (HELD, PENDING_REPEATABLE) if repeatable else (HELD,)

        def may_free(page: int) -> bool:
            if state.full.state[page] not in states:
                return False
            if hybrid and kind.side is c.Side.FULL:
                return state.is_tombstoned(page)
            return not hybrid or forgiving or state.is_aligned(page)

        return self._stretches(may_free)

    def _spans_for(
        self, kind: type[c.Release], stretches: list[c.Span], picks: Picks
    ) -> tuple[c.Span, ...]:
        first = picks.one_of(stretches)
        if picks.one_in(32):
            return (first._replace(stop=first.start),)
        if kind.shape is c.Shape.SEGMENT:
            return (self._segment(first, picks),)
        if kind.shape is c.Shape.SEGMENTS:
            return self._segments([span for span in stretches if span.run == first.run], picks)
        chosen = [first, *(picks.one_of(stretches) for _ in range(picks.one_of((0, 0, 1, 2))))]
        spans = [span if picks.one_in(2) else _any_part(span, picks) for span in chosen]
        if picks.one_in(4):  # Out of order, with the slots of a page apart.
            cuts = [_cut(span, picks) for span in spans]
            spans = picks.some_of([half for cut in cuts for half in cut], 2 * len(cuts))
        return tuple(span for span in spans if span.start < span.stop)

    def _segment(self, stretch: c.Span, picks: Picks) -> c.Span:
        span = self._whole_pages(stretch, picks)
        if picks.one_in(4):  # Ending mid-page.
            last_page_start = span.stop - 1 - (span.stop - 1) % self._state.page_size
            return span._replace(stop=picks.between(last_page_start + 1, span.stop))
        return span

    def _segments(self, stretches: list[c.Span], picks: Picks) -> tuple[c.Span, ...]:
        size, segments = self._state.page_size, []
        for run, start, stop in stretches:
            seam = min(stop, start + picks.between(0, (stop - start) // size) * size)
            for piece in (c.Span(run, start, seam), c.Span(run, seam, stop)):
                if piece.start < piece.stop:
                    segments.append(self._segment(piece, picks))
                elif piece.start % size == 0 and picks.one_in(8):
                    segments.append(piece)
        return tuple(segments)

    def _whole_pages(self, stretch: c.Span, picks: Picks) -> c.Span:
        if picks.one_in(2):
            return stretch
        size, indexes = self._state.page_size, self._state.page_indexes(stretch)
        first = picks.one_of(indexes)
        stop = picks.between(first + 1, indexes.stop) * size
        return c.Span(stretch.run, first * size, min(stop, stretch.stop))

    def _stretches(self, test: PageTest) -> list[c.Span]:
        """The longest spans in which every page passes."""
        size, stretches = self._state.page_size, []
        for name, run in self._state.runs.items():
            passing = [i not in run.lost and test(page) for i, page in enumerate(run.pages)]
            start = 0
            for passes, pages in groupby(passing):
                stop = start + len(list(pages)) * size
                if passes:
                    stretches.append(c.Span(name, start, min(stop, run.length)))
                start = stop
        return stretches

    def _tombstones(self) -> list[c.Span]:
        return self._stretches(lambda page: self._is_held(page) and self._state.is_tombstoned(page))

    def _is_held(self, page: int) -> bool:
        return bool(self._state.full.state[page] == HELD)

    def _growable(self) -> list[str]:
        state = self._state
        return [name for name in state.runs if not legality.why_not_growable(state, name)]

    def _page_count(self, picks: Picks) -> int:
        """Mostly a few, sometimes just what a pool has left, or one more."""
        if picks.one_in(4):
            pool = picks.one_of((self._state.full, self._state.swa))
            return max(1, pool.free_count() + picks.one_of((0, 0, 1, -1)))
        return picks.one_of((1, 1, 2, 3))

    def _token_count(self, length: int, picks: Picks, small: bool = False) -> int:
        """So that the run ends on a page boundary, one either side of it, or anywhere."""
        size = self._state.page_size
        page_count = picks.one_of((1, 1, 1, 2)) if small else self._page_count(picks)
        boundary = (length // size + page_count) * size
        short_by = picks.one_of((0, 0, 1, size - 1, picks.below(size)))
        return max(1, boundary - short_by - length)

    def _new_name(self) -> str:
        self._names_used += 1
        return name_for(self._names_used - 1)


def _always(command: c.Command) -> Callable[[Picks], c.Command]:
    return lambda picks: command


def _any_part(span: c.Span, picks: Picks) -> c.Span:
    start = picks.between(span.start, span.stop - 1)
    return c.Span(span.run, start, picks.between(start + 1, span.stop))


def _cut(span: c.Span, picks: Picks) -> tuple[c.Span, c.Span]:
    middle = picks.between(span.start, span.stop)
    return span._replace(stop=middle), span._replace(start=middle)
