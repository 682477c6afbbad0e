"""What a search has done, apart from what it has found."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from kvcheck.model.configuration import Configuration, Setup
from kvcheck.model.failure import CodePath, Exclusion
from kvcheck.model.trace import Trace
from kvoracle.commands import Command
from kvoracle.subjects import SourceLine


@dataclass
class Exploration:
    """How far the exhaustive search of one scope got."""

    merging_ignores: list[str] = field(default_factory=list)
    limits: str = ""
    states: int = 0
    transitions: int = 0
    depth: int = 0  # The most steps that any state needs.
    complete: bool = False  # Every sequence up to the depth limit was covered.
    closed: bool = False  # And no longer one reaches a new state.

    @property
    def verdict(self) -> str:
        return "closed" if self.closed else "covered to depth" if self.complete else "partial"


class Origin(Enum):
    FRESH = auto()  # As in a search that is not aimed.
    HINTED = auto()
    DERIVED = auto()  # From another sequence.


class Passage(NamedTuple):
    """One sequence of an aimed search."""

    configuration: Configuration
    trace: Trace
    waypoints: list[int]  # Those that it has passed, by their numbers.
    origin: Origin


class Details(dict[str, Any]):
    """A target's account of what was really run."""

    def update(self, details: Any) -> None:  # type: ignore[override]
        """Each process knows only what has run in it, so lists are united."""
        for name, value in details.items():
            is_list = type(value) is list
            self[name] = list(dict.fromkeys(self.get(name, []) + value)) if is_list else value


@dataclass
class Statistics:
    """Each field is summed over tasks and processes. Each int is in the JSON report too."""

    seconds: float = 0.0  # Of search, with start-up and shrinking left out.
    settles: int = 0  # Waits for a count of free pages that the target declared.
    launches: int = 0  # On the device, as the sync watch saw them.
    unwatched_steps: int = 0
    steps_by_configuration: Counter[Configuration] = field(default_factory=Counter)
    hard_cases: Counter[str] = field(default_factory=Counter)  # How often each was reached.
    # The kinds of command that have worked, and those that failed or were refused with room.
    completed: set[tuple[CodePath, type[Command]]] = field(default_factory=set)
    denied: set[tuple[CodePath, type[Command]]] = field(default_factory=set)
    left_out: set[tuple[Configuration, Exclusion]] = field(default_factory=set)
    explorations: dict[Setup, Exploration] = field(default_factory=dict)
    # With a base: the changed lines that ran, those in functions that kvcheck has replaced, and the
    # changed modules that have run.
    executed_lines: set[SourceLine] = field(default_factory=set)
    replaced_lines: set[SourceLine] = field(default_factory=set)
    modules_run: set[str] = field(default_factory=set)
    passages: list[Passage] = field(default_factory=list)  # That the driver has yet to look at.
    corpus: dict[Trace, str] = field(default_factory=dict)  # Worth keeping, each with its folder.
    details: Details = field(default_factory=Details)

    @property
    def steps(self) -> int:
        return self.steps_by_configuration.total()

    def add(self, other: "Statistics") -> None:
        for name, theirs in vars(other).items():
            if isinstance(theirs, int | float | list):
                vars(self)[name] += theirs
            else:
                vars(self)[name].update(theirs)
