"""A user's `Scheduler` as the layer's engine: checks what it gives, and renumbers it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcheck.layers.scheduler.engine import SchedulerEngine
from kvcheck.lockstep.conformance import Malformed, number, numbers, reading, typed
from kvcheck.protocol import scheduler as p
from kvcheck.sync.observer import suspended
from kvoracle import Geometry
from kvoracle.scheduler.groups import Attention


class AdaptedScheduler(SchedulerEngine):
    def __init__(
        self, adapter: p.Scheduler, offered: frozenset[str], geometry: Geometry, first_page: int
    ) -> None:
        self._adapter, self._offered = adapter, offered
        with reading(adapter, "__init__"):
            self.groups = [typed(each, p.Group, "a group") for each in adapter.groups]
            self.terms = typed(adapter.terms, p.Terms, "terms")
            if not self.groups:
                raise Malformed("no groups")
        self.loop_name = adapter.loop_name
        self._numbering = _Numbering(self.groups, 1 - first_page)

    def offers(self, method: str) -> bool:
        return method in self._offered

    def submit(self, request: p.Request) -> None:
        self._queue("submit", request)

    def abort(self, name: str | None) -> None:
        self._queue("abort", name)

    def flush(self) -> None:
        self._queue("flush")

    def pause(self, mode: p.PauseMode) -> None:
        self._queue("pause", mode)

    def resume(self) -> None:
        self._queue("resume")

    def close(self, session: str) -> None:
        self._queue("close", session)

    def land(self, name: str, arrives: p.Arrival) -> None:
        self._queue("land", name, arrives)

    def catch_up(self, stored: p.Arrival) -> None:
        self._queue("catch_up", stored)

    def step(self, outside: p.Outside) -> None:
        self._adapter.step(_Renumbered(outside, self._adapter, self._numbering))

    def snapshot(self) -> p.Snapshot:
        with reading(self._adapter, "snapshot"):
            return self._numbering.snapshot(self._adapter.snapshot())

    def cached(self) -> Mapping[p.Pool, p.Cached]:
        pages = self._numbering.pages
        with reading(self._adapter, "cached"):
            return {
                pool: typed(cached, p.Cached)._replace(
                    evictable=pages(cached.evictable), locked=pages(cached.locked)
                )
                for pool, cached in self._adapter.cached().items()
            }

    def _queue(self, method: str, *arguments: object) -> None:
        """The engine itself does not run yet, so any error is the adapter's."""
        with reading(self._adapter, method):
            getattr(self._adapter, method)(*arguments)


class _Numbering:
    """From the engine's numbers to the oracle's. Raises `Malformed`."""

    def __init__(self, groups: Sequence[p.Group], shift: int) -> None:
        self._groups, self._shift = groups, shift

    def pages(self, pages: Any) -> list[int]:
        return [page + self._shift for page in numbers(pages, "pages")]

    def slots(self, pool: p.Pool, slots: Any) -> list[int]:
        shift = self._shift * pool.page_size
        return [0 if slot < 0 else slot + shift for slot in numbers(slots, "slots")]

    def by_group(self, kind: type, given: Any, convert: Callable[..., Any]) -> tuple[Any, ...]:
        pools = [group.pool for group in self._groups if isinstance(group, kind)]
        if len(given) != len(pools):
            raise Malformed(f"{len(given)} entries for {len(pools)} {kind.__name__} groups")
        return tuple(map(convert, pools, given))

    def tables(self, given: Any, kind: type = Attention) -> tuple[NDArray[np.int64], ...]:
        return self.by_group(kind, given, lambda *both: np.array(self.slots(*both), np.int64))

    def row(self, row: p.Row) -> p.Row:
        return typed(row, p.Row, "a row")._replace(  # type: ignore[no-any-return]
            start=number(row.start, "start"),
            stop=number(row.stop, "stop"),
            tokens=numbers(row.tokens, "tokens"),
            writes=self.tables(row.writes),
            tables=self.tables(row.tables),
            states=self.by_group(p.Recurrent, row.states, self._state_use),
        )

    def snapshot(self, snapshot: p.Snapshot) -> p.Snapshot:
        typed(snapshot, p.Snapshot)
        for pool in {group.pool for group in self._groups}.difference(snapshot.free):
            raise Malformed(f"no free list for {pool}")
        return snapshot._replace(
            free={pool: self.pages(free) for pool, free in snapshot.free.items()},
            running={name: self.tables(tables) for name, tables in snapshot.running.items()},
            queued_states={
                name: (pool, self.pages([page])[0])
                for name, (pool, page) in snapshot.queued_states.items()
            },
            counts={
                pool: p.Counts(numbers(references, "references"), self.pages(held), free)
                for pool, (references, held, free) in snapshot.counts.items()
            },
        )

    def _state_use(self, pool: p.Pool, use: p.StateUse) -> p.StateUse:
        slots = self.slots(pool, [slot for _, slot in use.writes])
        lengths = numbers([length for length, _ in use.writes], "lengths")
        return p.StateUse(self.slots(pool, use.reads), list(zip(lengths, slots, strict=True)))


class _Renumbered:
    """The `Outside` that the adapter sees."""

    def __init__(self, outside: p.Outside, adapter: p.Scheduler, numbering: _Numbering) -> None:
        self._outside, self._adapter, self._numbering = outside, adapter, numbering
        self.flushed, self.landed = outside.flushed, outside.landed

    def forward(self, rows: Sequence[p.Row]) -> list[list[int]]:
        with self._reading():
            rows = list(map(self._numbering.row, rows))
        return self._outside.forward(rows)

    def receive(self, output: p.Output) -> None:
        with self._reading():
            tokens = numbers(typed(output, p.Output, "an output").tokens, "tokens")
            ending = output.ending and typed(output.ending, p.Ending, "ending")
        self._outside.receive(output._replace(tokens=tokens, ending=ending))

    def inspect(self, snapshot: p.Snapshot) -> None:
        with self._reading():
            snapshot = self._numbering.snapshot(snapshot)
        self._outside.inspect(snapshot)

    def copy(self, pool: p.Pool, sources: Sequence[int], targets: Sequence[int]) -> None:
        with self._reading():
            both = [self._numbering.slots(pool, slots) for slots in (sources, targets)]
        self._outside.copy(pool, *both)

    def clear(self, pool: p.Pool, slots: Sequence[int]) -> None:
        with self._reading():
            slots = self._numbering.slots(pool, slots)
        self._outside.clear(pool, slots)

    def save(self, pool: p.Pool, slots: Sequence[int]) -> p.Contents:
        with self._reading():
            slots = self._numbering.slots(pool, slots)
        return self._outside.save(pool, slots)

    def restore(self, pool: p.Pool, slots: Sequence[int], contents: p.Contents) -> None:
        with self._reading():
            slots, held = self._numbering.slots(pool, slots), numbers(contents, "contents")
            if len(held) != len(slots):
                raise Malformed(f"{len(held)} contents for {len(slots)} slots")
        self._outside.restore(pool, slots, np.array(held, np.int64))

    def reread(self, row: p.Row, tables: p.Slots) -> None:
        with self._reading():
            row, tables = self._numbering.row(row), self._numbering.tables(tables)
        self._outside.reread(row, tables)

    def draft(self, passes: Sequence[p.Drafting]) -> list[list[int]]:
        tables = self._numbering.tables
        with self._reading():
            passes = [each._replace(tables=tables(each.tables, p.DraftLayer)) for each in passes]
        return self._outside.draft(passes)

    def accepted(self, rows: Sequence[p.Row]) -> list[int]:
        return self._outside.accepted(rows)

    def load(self, load: p.Load, steps_in_flight: int) -> None:
        numbering = self._numbering
        with self._reading():
            load = load._replace(
                tables=numbering.tables(load.tables),
                draft_tables=numbering.tables(load.draft_tables, p.DraftLayer),
                states=numbering.by_group(p.Recurrent, load.states, numbering.slots),
            )
        self._outside.load(load, steps_in_flight)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Tensors may be read here, as a kernel would read them."""
        with suspended(), reading(self._adapter, "step"):
            yield
