"""What a target builds for the scheduler layer: a server with no weights and no sockets."""

from collections.abc import Callable, Iterable
from types import FrameType

from kvcheck.layers.allocator.engine import AllocatorEngine
from kvcheck.protocol.scheduler import Pool, Scheduler

NotePages = Callable[[str, Pool, Iterable[int]], None]  # With what befell them, such as "freed".


class SchedulerEngine(Scheduler):
    """The public protocol with pages from 1 and tables as arrays, and what tells faults apart."""

    allocator: AllocatorEngine | None = None  # If it has one whose calls the contracts can judge.

    def offers(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Scheduler, method)

    def watch_pages(self, note: NotePages) -> None:
        """For an engine with no `allocator`: call `note` whenever pages are taken or freed."""

    def schedules(self, frame: FrameType) -> bool:
        """Whether that is the scheduler's own code, and not its cache's or its allocator's."""
        return True
