"""What to implement so that kvcheck can be the clients and the model of an engine's own loop.

The adapter replaces the engine's worker and its sockets, and nothing else. It hands each forward
step to `Outside` as the worker was sent it, and holds no expectations.

Slots and pages have the engine's own numbers: page p has the slots from p * page_size on, and the
first page is `Engine.first_page`. Where a table has no slot for a position, give -1.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvcheck.errors import StartUpRefused
from kvoracle.scheduler.commands import Arrival, PauseMode, Sending, Turn
from kvoracle.scheduler.groups import (
    ChunkedLocal,
    DraftLayer,
    FullAttention,
    Group,
    Pool,
    Recurrent,
    SlidingWindow,
)
from kvoracle.scheduler.observed import (
    Cached,
    Counts,
    Drafting,
    Ending,
    Load,
    Output,
    Row,
    Slots,
    Snapshot,
    StateUse,
    Terms,
)

__all__ = [
    "Arrival",
    "Cached",
    "ChunkedLocal",
    "Contents",
    "Counts",
    "DraftLayer",
    "Drafting",
    "Ending",
    "FullAttention",
    "Group",
    "Load",
    "Output",
    "Outside",
    "PauseMode",
    "Pool",
    "Recurrent",
    "Request",
    "Row",
    "Scheduler",
    "SlidingWindow",
    "Slots",
    "Snapshot",
    "StartUpRefused",
    "StateUse",
    "Terms",
    "Turn",
]


Contents = NDArray[np.int64]  # One number for each slot.


class Request(NamedTuple):
    name: str
    prompt: bytes  # A token is 0 to 255.
    stop_token: int | None
    options: Sending  # Such as `new`, the most tokens in its answer, and `priority`.


class Outside(Protocol):
    """The device, the model and the clients, as an engine calls them in an iteration.

    None of these raises. After a fault they go on giving answers of the right shape.
    """

    def forward(self, rows: Sequence[Row]) -> list[list[int]]:
        """For each row, its accepted drafts and then the next token."""

    def receive(self, output: Output) -> None: ...

    def flushed(self) -> None:
        """The engine has agreed to a flush."""

    def inspect(self, snapshot: Snapshot) -> None:
        """Judges the pools now too, as when more steps are in flight than will be at the end."""

    def copy(self, pool: Pool, sources: Sequence[int], targets: Sequence[int]) -> None:
        """The worker copies those slots. All are read before any is written."""

    def clear(self, pool: Pool, slots: Sequence[int]) -> None:
        """The worker zeroes them."""

    def save(self, pool: Pool, slots: Sequence[int]) -> Contents:
        """What those slots hold now, for a copy to the host. 0 stands for nothing."""

    def restore(self, pool: Pool, slots: Sequence[int], contents: Contents) -> None:
        """A copy from the host writes them."""

    def reread(self, row: Row, tables: Slots) -> None:
        """The row's step has run later than `forward` was called, and has found those tables."""

    def draft(self, passes: Sequence[Drafting]) -> list[list[int]]:
        """With speculation: after `forward`, the drafts for the next step of some of its rows."""

    def accepted(self, rows: Sequence[Row]) -> list[int]:
        """With speculation: how many of each row's drafts `forward` is going to accept."""

    def load(self, load: Load, steps_in_flight: int) -> None:
        """With transfer: the worker starts a load, while so many forward steps are unfinished."""

    def landed(self, name: str, stop: int) -> int:
        """The load has ended, with the positions up to `stop`. Gives the token after all of it.

        That follows `Scheduler.land`, or the engine's telling the sender to give up.
        """


class Scheduler(ABC):
    """A client's command only waits for the next `step` to receive it.

    `step` runs under the sync watch. The readers run outside it, and must change nothing.
    """

    groups: Sequence[Group]
    terms = Terms()
    loop_name = "step"  # The engine's function that holds its loop, for the report.

    @abstractmethod
    def submit(self, request: Request) -> None: ...

    @abstractmethod
    def abort(self, name: str | None) -> None:
        """None for all. If the engine sends nothing back, give the `Output` that ends it."""

    @abstractmethod
    def step(self, outside: Outside) -> None:
        """One iteration of the engine's loop."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """A reader."""

    def cached(self) -> Mapping[Pool, Cached]:
        """A reader, called at rest. Leave it out if cached pages wait on the free list."""
        return {}

    def flush(self) -> None:
        """Ask for all that is cached to be dropped. The engine may decline."""
        raise NotImplementedError

    def pause(self, mode: PauseMode) -> None:
        raise NotImplementedError

    def resume(self) -> None:
        raise NotImplementedError

    def close(self, session: str) -> None:
        """With streaming. A session opens with the first request whose `options` are a `Turn`."""
        raise NotImplementedError

    def catch_up(self, stored: Arrival) -> None:
        """With a host tier: its copies end before the next step, and its storage does so much."""
        raise NotImplementedError

    def land(self, name: str, arrives: Arrival) -> None:
        """With transfer: end that request's load, and call `Outside.landed`, in a later step."""
        raise NotImplementedError
