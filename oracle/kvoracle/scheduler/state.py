"""What is true between two commands."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from kvoracle.commands import Command
from kvoracle.geometry import Geometry
from kvoracle.scheduler.commands import Sending
from kvoracle.scheduler.groups import Attention, DraftLayer, Group, Pool, Recurrent
from kvoracle.scheduler.memory import Memory
from kvoracle.scheduler.observed import Ending, Load, Terms
from kvoracle.scheduler.text import Text

# An engine may keep some room for itself: for rounding, and for a step that it plans ahead.
_SPARE_PAGES, _SPARE_SLOTS = 3, 4
_DRAFT_SLOTS = 12  # For the drafts of this step and of the next.
_STATE_PAGES = 6  # For a request in a recurrent group: its state, one to go on from, and drafts.
MOST_IN_FLIGHT = 8


class Stage(StrEnum):
    WAITING = "waiting"
    LOADING = "loading"
    LOADED = "loaded"  # Or its load has failed. It has not run since.
    MID_PROMPT = "mid-prompt"
    DECODING = "decoding"
    RETRACTED = "retracted"  # It has run, and holds no KV now.
    ENDED = "ended"


@dataclass(eq=False)
class Request:
    name: str
    prompt: bytes
    options: Sending
    stage: Stage = Stage.WAITING
    ending: Ending | None = None
    delivered: int = 0  # Tokens of its answer.
    extras: list[int] = field(default_factory=list)  # Delivered likewise.
    # The first position of each of its latest rows, by the number of the forward step.
    starts: dict[int, int] = field(default_factory=dict)
    computed: int = 0  # Where its latest row ended.
    furthest: int = 0  # Where any did.
    aborted_when: Stage | None = None
    may_start_over: bool = False  # After an abort: whether it may have been retracted since.
    late_rows: int = 0  # Since its abort, or since its end.
    state_pages: list[tuple[Pool, int]] = field(default_factory=list)  # Of its latest state.
    load: Load | None = None  # Its latest.
    load_has_failed: bool = False
    has_other_tokens: bool = False  # On its way out, it has been given some that are not its own.

    def __post_init__(self) -> None:
        self.text = Text(self.prompt, self.options.salt)
        start, stop = len(self.prompt), self.options.stop
        self.stop_token = self.text.tokens(start + stop - 1, start + stop)[0] if stop else None
        longest = self.text.tokens(start, start + self.options.new)
        self.answer = longest
        if self.stop_token is not None and self.stop_token in longest:
            self.answer = longest[: longest.index(self.stop_token) + 1]

    @property
    def is_aborted(self) -> bool:
        return self.aborted_when is not None

    @property
    def longest(self) -> int:
        """Its length at the most. An engine cannot foresee a stop token."""
        return len(self.prompt) + self.options.new


@dataclass
class Session:
    """An engine may keep its KV, and whatever else a request needs, until it is closed."""

    history: bytes = b""
    turn: Request | None = None  # That has not ended.
    is_open: bool = True


@dataclass
class Iteration:
    """What one `step` has done."""

    rows: list[tuple[str, int, int, Stage]] = field(default_factory=list)  # With the stage before.
    drafts: dict[str, tuple[int, int]] = field(default_factory=dict)  # Accepted, of so many.
    loads: list[Load] = field(default_factory=list)  # That it has started.
    landed: list[str] = field(default_factory=list)
    retracted: list[str] = field(default_factory=list)
    ended: list[tuple[str, Ending]] = field(default_factory=list)
    restored: int = 0  # Slots, by copies from the host.
    began_busy: bool = False  # A request held KV, or a step was in flight.
    has_flushed: bool = False
    has_progressed: bool = False


class SchedulerState:
    def __init__(self, geometry: Geometry, groups: Sequence[Group], terms: Terms) -> None:
        self.geometry, self.terms = geometry, terms
        self.attention = [group for group in groups if isinstance(group, Attention)]
        self.recurrent = [group for group in groups if isinstance(group, Recurrent)]
        self.draft_layers = [group for group in groups if isinstance(group, DraftLayer)]
        self.pools = list(dict.fromkeys(group.pool for group in groups))
        self.attention_in = {
            pool: [index for index, group in enumerate(self.attention) if group.pool == pool]
            for pool in self.pools
        }
        self.memory = Memory(groups)
        self._marks = {id(group): index for index, group in enumerate(groups)}
        self.requests: dict[str, Request] = {}
        self.open: dict[str, Request] = {}  # Those that have not ended.
        self.sessions: dict[str, Session] = {}
        self.is_paused = False
        self.unread: list[Command] = []  # Sent since the latest iteration began.
        self.iteration = Iteration()  # The one in progress, or else the latest.
        self.forward_count = 0
        self.steps_in_flight = 0
        self.free_pages = {pool: pool.pages for pool in self.pools}
        self.loads: dict[str, Load] = {}  # Those that have not landed.
        self.awaited: list[str] = []  # Those of them whose end the trace has not yet given.
        # With transfer: for each of the latest forward steps, the request that used each page.
        self.users_by_step = deque[dict[Pool, dict[int, str]]](maxlen=MOST_IN_FLIGHT)
        self.is_flushed = False  # Nothing has run since a flush.
        self.has_had_requests = False  # Since a flush.
        self.empty_iterations = 0  # In a row: no request open, run or ended, and no pause.
        self.quiet_iterations = 0  # In a row: the same, with no step in flight.
        self.idle_iterations = 0  # In a row: a request open, no pause, and nothing done.
        self.is_copying = False
        self.copying_iterations = 0  # In a row: copies under way, and no forward step.
        self.repeated_tokens = 0  # Computed since any request last got further.
        self.stalled: Request | None = None  # Until something gets further, or it is aborted.

    @property
    def has_open_sessions(self) -> bool:
        return any(session.is_open for session in self.sessions.values())

    def mark(self, group: Group) -> int:
        """It is added to the group's tags, since groups may share a pool."""
        return self._marks[id(group)]

    def tokens_in(self, pool: Pool, pages: int) -> int:
        """How many tokens so many pages hold, in all of the pool's attention groups at once."""
        sizes = [self.attention[index].page_tokens for index in self.attention_in[pool]]
        if not sizes:
            return self.geometry.row_length
        common = math.lcm(*sizes)
        return pages * common // sum(common // size for size in sizes)

    @property
    def session_lengths(self) -> list[int]:
        return [len(each.history) for each in self.sessions.values() if each.is_open]

    def tight_pool(self, *requests: Request, kept: Sequence[int] = ()) -> Pool | None:
        """The smallest pool, if it could not hold those requests whole, with room to spare.

        `kept` has the length of each other holder.
        """
        lengths = [*kept, *(request.longest for request in requests)]

        spare_slots = _SPARE_SLOTS + _DRAFT_SLOTS * self.geometry.speculation

        def room(pool: Pool) -> int:
            states = _STATE_PAGES * sum(group.pool == pool for group in self.recurrent)
            spare = states + _SPARE_PAGES * len(self.attention_in[pool])
            if (pages := pool.pages - len(lengths) * spare) < 0 and not self.attention_in[pool]:
                return pages
            return self.tokens_in(pool, pages) - len(lengths) * spare_slots

        smallest = min(self.pools, key=room)
        return smallest if sum(lengths) > room(smallest) else None
