"""Streams and events for a host tier's copy engine. A copy runs until something waits for it.

Those of `cuda_api` finish all work at once, which would hide every copy in flight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvcheck.sync.emulated import cuda_api
from kvcheck.sync.observer import record_if_watched


@dataclass(eq=False)
class Transfer:
    """One launch of a copy kernel, with the slots that it was given."""

    to_host: bool
    is_swa: bool
    host_slots: list[int]
    device_slots: list[int]
    may_be_awaited: bool  # Blocking on it is the policy that the user chose, and no finding.
    done: bool = field(default=False, init=False)


class Event:
    def __init__(self, **options: object) -> None:
        self.behind: frozenset[Transfer] = frozenset()

    def record(self, stream: "Stream | None" = None) -> None:
        self.behind = (stream or current_stream()).unfinished()

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        return all(transfer.done for transfer in self.behind)

    def synchronize(self) -> None:
        unfinished = [transfer for transfer in self.behind if not transfer.done]
        if unfinished and not any(transfer.may_be_awaited for transfer in unfinished):
            record_if_watched("Event.synchronize")
        self.complete()

    def complete(self) -> None:
        """Time passes."""
        for transfer in self.behind:
            transfer.done = True


class Stream(cuda_api.Stream):
    def __init__(self) -> None:
        super().__init__()
        self._behind: frozenset[Transfer] = frozenset()

    def unfinished(self) -> frozenset[Transfer]:
        """Those that its next work would run after."""
        self._behind = frozenset(transfer for transfer in self._behind if not transfer.done)
        return self._behind

    def launch(self, transfer: Transfer) -> None:
        self._behind |= {transfer}

    def wait_event(self, event: object) -> None:
        assert isinstance(event, Event)
        self._behind |= event.behind

    def wait_stream(self, stream: object) -> None:
        assert isinstance(stream, Stream)
        self._behind |= stream.unfinished()


_selected = [Stream()]


def restart() -> Stream:
    """Forget earlier caches' copies. Returns the stream of the scheduler and the model."""
    _selected[:] = [Stream()]
    return _selected[0]


def current_stream() -> Stream:
    return _selected[-1]


@contextmanager
def stream(selected: Stream) -> Iterator[None]:
    _selected.append(selected)
    try:
        yield
    finally:
        _selected.pop()
