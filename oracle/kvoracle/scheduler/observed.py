"""What an engine shows of itself: its forward steps, its outputs and its pools."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvoracle.scheduler.groups import Pool

Slots = tuple[NDArray[np.int64], ...]  # An array for each attention group, or each draft layer.


class Terms(NamedTuple):
    """What the server's front end lets through to the engine."""

    context: int = 0  # The most tokens in a prompt and its answer. 0 if the pools are the limit.
    salts: bool = False
    extras: bool = False
    empty_answers: bool = False


class StateUse(NamedTuple):
    """A row's slots in one recurrent group."""

    reads: Sequence[int]  # Each holds the state before the row. At position 0 that is a clear slot.
    writes: Sequence[tuple[int, int]]  # Each is a length, and the slot for the state after it.


class Row(NamedTuple):
    """One request's part of a forward step, as the worker was sent it."""

    request: str
    start: int  # Its first position.
    stop: int
    tokens: Sequence[int]
    writes: Slots  # One for each token.
    tables: Slots  # By position, from 0.
    other_stops: tuple[int, ...] = ()  # Where the worker is sent that length more than once.
    is_ending: bool = False  # The engine has decided to abort, refuse or finish the request.
    is_admitted: bool = False  # Just now, though perhaps not for the first time.
    drafts: int = 0  # So many of its last tokens are guesses, which the step verifies.
    states: tuple[StateUse, ...] = ()  # One for each recurrent group.


class Drafting(NamedTuple):
    """A drafter's pass over a request's row in the forward step that has just run."""

    request: str
    drafts: int  # How many to make.
    stop: int = 0  # A draft layer writes from the row's start up to here.
    tables: Slots = ()  # By position, from 0.


class Load(NamedTuple):
    """KV that comes from elsewhere. It may be written at any moment until it has landed."""

    request: str
    start: int
    stop: int
    tables: Slots  # By position, from 0. A slot of page 0 is not loaded, as behind a window.
    draft_tables: Slots = ()
    states: tuple[Sequence[int], ...] = ()  # For each recurrent group, the slots for the last one.


class Ending(StrEnum):
    LENGTH = "finished"
    STOP = "stopped"
    ABORTED = "aborted"  # Because its client asked.
    NO_ROOM = "refused"  # As too long, or for lack of memory.
    SHED = "shed"  # By a limit on the queue, or on time.
    FAILED = "failed"  # Because its load did.


class Output(NamedTuple):
    request: str
    tokens: Sequence[int]  # The new ones.
    ending: Ending | None = None
    extras: Sequence[int] = ()  # The new ones, each as the token that it was made from.


class Counts(NamedTuple):
    """The books of a pool whose pages are counted by reference."""

    references: list[int]  # The count of each page, from page 1 on.
    held: Sequence[int]  # The pages of every holder, one after the other.
    free: int  # How many pages the engine believes to be free.


class Snapshot(NamedTuple):
    """After an iteration."""

    free: Mapping[Pool, Sequence[int]]  # Each free list, with its duplicates.
    running: Mapping[str, Slots]  # The tables of those that hold KV, until their last result.
    steps_in_flight: int = 0  # Launched, with results that the engine has not yet taken.
    counts: Mapping[Pool, Counts] = {}
    has_work: bool = False  # Besides such steps, as when the worker has yet to hear of an end.
    is_copying: bool = False  # To or from a host tier or its storage. Requests may wait for that.
    # A state page of each queued request that has one, unless it may be waiting for a prefetch.
    queued_states: Mapping[str, tuple[Pool, int]] = {}


class Cached(NamedTuple):
    """The pages of one pool that the prefix cache keeps off the free list."""

    evictable: Sequence[int] = ()
    locked: Sequence[int] = ()
    evictable_size: int | None = None  # In slots, if the engine keeps such a count.
