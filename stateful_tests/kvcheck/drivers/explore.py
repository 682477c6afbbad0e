"""`kvcheck explore`: breadth-first search of every legal sequence in a layer's scope."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from kvcheck.drivers.budget import Shares
from kvcheck.drivers.driver import Driver, Task, TaskContext
from kvcheck.drivers.saved_state import SavedState
from kvcheck.errors import CheckError
from kvcheck.layers import layer_named
from kvcheck.lockstep.replay import replay
from kvcheck.lockstep.scope import CALLS_IN_A_GROUP, Scope
from kvcheck.lockstep.step import Lockstep
from kvcheck.model.configuration import Configuration, Selection, Setup
from kvcheck.model.failure import Situation
from kvcheck.model.statistics import Exploration, Statistics
from kvcheck.model.trace import Steps
from kvcheck.targets.loaded import LoadedTarget
from kvoracle.commands import Command

_MOST_SAVED = 3000  # At one depth. Each is a copy of both sides' state.


class State(NamedTuple):
    """The steps that lead to it and, if the target can be rewound, a copy of it."""

    path: Steps
    saved: tuple[Lockstep, SavedState] | None = None


@dataclass(frozen=True)
class Explore(Driver):
    depth: int | None = None  # Left out, the scope's own.
    ends = True

    def configurations(self, loaded: LoadedTarget, selection: Selection) -> list[Configuration]:
        """One configuration for each layer, variant and page size: the cheapest to step."""
        alike: dict[object, list[Configuration]] = {}
        if selection.layer and not layer_named(selection.layer).scope:
            raise CheckError(f"the {selection.layer} layer has too many states to explore: use run")
        for c in (c for c in loaded.configurations(selection) if layer_named(c.layer).scope):
            if selection.page_sizes or c.page_size in layer_named(c.layer).scope.page_sizes:
                alike.setdefault((c.layer, c.variant, c.page_size), []).append(c)
        return [min(choices, key=loaded.target.step_cost) for choices in alike.values()]

    def tasks(self, shares: Shares, so_far: Statistics) -> Iterator[Task]:
        scopes = {
            Setup(c.layer, geometry, c.options): c
            for c in shares.costs
            for geometry in layer_named(c.layer).scope.geometries(c)
        }
        so_far.explorations |= dict.fromkeys(scopes, not_begun := Exploration())
        for setup, configuration in scopes.items():
            job = partial(_explore, setup=setup, depth=self.depth)
            # After a crash it begins again, without the command that crashed.
            while so_far.explorations[setup] is not_begun:
                yield Task(job, configuration, math.inf)


@torch.inference_mode()  # As in a server, and it spares each tensor operation some bookkeeping.
def _explore(context: TaskContext, *, setup: Setup, depth: int | None) -> None:
    result = BreadthFirst(context, setup).search(depth or layer_named(setup.layer).scope.depth)
    context.statistics.explorations[setup] = result


@dataclass
class BreadthFirst:
    context: TaskContext
    setup: Setup
    merges: bool = True
    # Each state, with the fewest calls that its open group has had on any way there.
    states: dict[Hashable, int] = field(default_factory=dict)
    _is_whole: bool = True  # Nothing has failed, been left out or been cut short.

    def search(self, depth_limit: int | None) -> Exploration:
        target, layer = self.context.loaded.target, self.setup.layer
        result = Exploration(target.merging_ignores(layer), layer_named(layer).scope.limits)
        self.context.loaded.monitor.runs_late = False  # A rewind would not take back such a copy.
        self.states[_key(self.context.loaded.start(self.setup))] = 0
        frontier = [State(())]
        while frontier and result.depth != depth_limit:
            reached: dict[Hashable, State] = {}
            for state in frontier:
                if self.context.is_spent():
                    self._is_whole, depth_limit = False, result.depth + bool(reached)
                    break
                for lockstep in self._successors(state):
                    result.transitions += 1
                    if not lockstep.ended:
                        self._note(lockstep, reached, is_last=result.depth + 1 == depth_limit)
            frontier = list(reached.values())
            result.depth += bool(reached)
        result.states, result.complete = len(self.states), self._is_whole
        result.closed = self._is_whole and not frontier
        return result

    def _note(self, lockstep: Lockstep, reached: dict[Hashable, State], is_last: bool) -> None:
        """A known state is searched again only if its group has more calls left this time."""
        key, path = _key(lockstep), tuple(lockstep.steps)
        calls = _scope(lockstep).calls_in_group(lockstep.steps) or 0
        if calls < self.states.get(key, math.inf):
            self.states[key] = calls
            is_saved = not is_last and len(reached) < _MOST_SAVED
            reached[key] = State(path, self._save(lockstep) if is_saved else None)
        if not self.merges:
            reached.pop(key, None)
            reached[path] = State(path)

    def _save(self, lockstep: Lockstep) -> tuple[Lockstep, SavedState] | None:
        if not self.context.loaded.target.rewinds:
            return None
        shared = lockstep.layer, lockstep.monitor, lockstep.journal, lockstep.statistics
        return lockstep, SavedState(lockstep, (*shared, self.setup, *lockstep.steps))

    def _successors(self, state: State) -> Iterator[Lockstep]:
        """Yields the lockstep after each legal command. The next iteration may rewind it."""
        journal, saved = self.context.loaded.journal, state.saved
        if saved:
            lockstep = saved[0]
            saved[1].rewind()
            journal.resume(self.setup, state.path)
        else:
            saved = self._save(lockstep := self._replay(state.path))
        place = journal.place()
        for number, legal in enumerate(list(self._legal_commands(lockstep))):
            if number and saved:
                saved[1].rewind()
                journal.rewind(place)
            elif number:
                lockstep = self._replay(state.path)
            for failure in lockstep.step(*legal):
                self.context.report(failure)
            self._is_whole &= not lockstep.ended
            yield lockstep

    def _legal_commands(self, lockstep: Lockstep) -> Iterator[tuple[Command, Situation]]:
        scope = _scope(lockstep)
        must_end = scope.calls_in_group(lockstep.steps) == CALLS_IN_A_GROUP
        for command in scope.commands(lockstep.steps):
            if must_end and not scope.ends_group(command):
                continue
            if (situation := lockstep.situation_if_allowed(command, ())) is None:
                continue
            if (command.verb, situation) in self.context.task.excluded:
                self._is_whole = False
            else:
                yield command, situation

    def _replay(self, path: Steps) -> Lockstep:
        loaded = self.context.loaded
        failures, divergence, _ = replay(lockstep := loaded.start(self.setup), path)
        if divergence or lockstep.ended:
            reason = divergence.reason if divergence else failures[-1].violation.name
            name = loaded.target.name
            raise CheckError(
                f"cannot explore {name}: a sequence ran otherwise this time ({reason})"
            )
        return lockstep


def _key(lockstep: Lockstep) -> Hashable:
    return _scope(lockstep).key(lockstep.steps), lockstep.fingerprint()


def _scope(lockstep: Lockstep) -> Scope:
    scope: Scope = lockstep.layer.scope(lockstep.oracle)
    return scope
