"""Streams and events, on which `Work` runs as late as they allow.

An ordinary torch operation is no `Work`: it runs at once.
"""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from operator import attrgetter
from typing import Any, Self

import torch

from kvcheck.sync.emulated.memory import CUDA
from kvcheck.sync.observer import record_if_watched

_numbers = count(1)


class Work:
    """First it runs, as far as later work on the device can tell. Then the host may see it done."""

    is_brief = False  # It is done by the time that anyone asks.
    may_be_awaited = False  # Blocking on it is a policy that the user chose, and no finding.
    number = 0  # In the order of launching.
    after: "frozenset[Work]" = frozenset()  # All that was unfinished, and is ordered before it.
    has_run = done = False

    def on_run(self) -> None:
        pass

    def on_done(self) -> None:
        pass


def run(works: Iterable[Work]) -> None:
    """They must include all that is unfinished before any of them."""
    for work in sorted(works, key=attrgetter("number")):
        if not work.has_run:
            work.has_run = True
            work.on_run()


def complete(works: Iterable[Work]) -> None:
    """Likewise."""
    for work in sorted(works, key=attrgetter("number")):
        if not work.done:
            run([work])
            work.done, work.after = True, frozenset()
            work.on_done()


class Event:
    device = CUDA

    def __init__(self, *options: object, **named_options: object) -> None:
        self.behind: frozenset[Work] = frozenset()

    def record(self, stream: "Stream | None" = None) -> None:
        self.behind = (stream or current_stream()).unfinished()

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        return _are_done(self.behind)

    def elapsed_time(self, end_event: Self) -> float:
        return 0.0

    def synchronize(self) -> None:
        record_if_watched("Event.synchronize")
        complete(self.behind)


class PolledEvent(Event):
    """For code that asks before it waits. A wait counts only if a long copy is unfinished."""

    def synchronize(self) -> None:
        unfinished = [work for work in self.behind if not (work.done or work.is_brief)]
        if unfinished and not any(work.may_be_awaited for work in unfinished):
            record_if_watched("Event.synchronize")
        complete(self.behind)


# Derived from torch.Stream because Tensor.record_stream checks its argument before any hook runs.
class Stream(torch.Stream):
    device = CUDA
    cuda_stream = 0
    __hash__ = object.__hash__
    # What is ordered before this stream runs at once, as the stream's ordinary operations do.
    is_eager = False

    def __new__(cls, *options: object, **named_options: object) -> Self:
        new: Any = super().__new__
        stream: Self = new(cls, device="cpu")
        return stream

    def __init__(self, *options: object, **named_options: object) -> None:
        self._outer: list[Stream] = []
        self._behind: frozenset[Work] = frozenset()

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __enter__(self) -> Self:
        self._outer.append(_selected.stream)
        _selected.stream = self
        return self

    def __exit__(self, *exception: object) -> None:
        _selected.stream = self._outer.pop()

    def unfinished(self) -> frozenset[Work]:
        """What its next work would run after."""
        self._behind = frozenset(work for work in self._behind if not work.done)
        return self._behind

    def launch(self, work: Work) -> None:
        work.number, work.after = next(_numbers), self.unfinished()
        self._follow(frozenset([work]))

    def wait_event(self, event: Any) -> None:
        self._follow(event.behind)

    def wait_stream(self, stream: Any) -> None:
        self._follow(stream.unfinished())

    def record_event(self, event: Any = None) -> Any:
        (event := event or Event()).record(self)
        return event

    def query(self) -> bool:
        return _are_done(self._behind)

    def synchronize(self) -> None:
        record_if_watched("Stream.synchronize")
        complete(self._behind)

    def _follow(self, works: frozenset[Work]) -> None:
        self._behind |= works
        _busy.add(self)
        if self.is_eager:
            run(self._behind)


def _are_done(works: frozenset[Work]) -> bool:
    if are_done := all(work.done or work.is_brief for work in works):
        complete(works)
    return are_done


DEFAULT_STREAM = Stream()
_busy: set[Stream] = set()  # Those that have had work since the last `restart`.


class _Selected(threading.local):
    stream = DEFAULT_STREAM


_selected = _Selected()


def current_stream(device: object = None) -> Stream:
    return _selected.stream


def set_stream(selected: Stream) -> None:
    _selected.stream = selected


def stream(selected: Stream | None) -> AbstractContextManager[object]:
    """Like torch's, it can be kept and entered again."""
    return nullcontext() if selected is None else selected


def complete_all() -> None:
    complete(frozenset().union(*(each.unfinished() for each in _busy)))


def restart() -> None:
    """Forgets the work of earlier engines."""
    while _busy:
        _busy.pop()._behind = frozenset()
