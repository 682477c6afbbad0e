"""`run`, aimed at a change.

A statement that has not run yet is sought by its hints. Fresh sequences go to the configurations
that pass the waypoints. Where a waypoint is seldom passed, other sequences go on from those that
have passed it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from kvcheck.drivers.budget import Shares
from kvcheck.drivers.driver import Driver, Task
from kvcheck.drivers.machines import run_machine
from kvcheck.drivers.run import next_task, task_steps
from kvcheck.layers import layer_named
from kvcheck.model.configuration import Configuration, Selection
from kvcheck.model.statistics import Statistics
from kvcheck.model.trace import Trace
from kvcheck.search.aim import sequences
from kvcheck.search.aim.bearings import Bearings, Front
from kvcheck.search.aim.corpus import folder_of
from kvcheck.search.aim.waypoints import Goal, Waypoint
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import Feature

_SEEKING = 0.9  # The most of the tasks, while a statement has not run.
_GOING_ON = 0.65  # The most of the tasks. A fault on a common line needs the variety of the rest.
_PATIENCE = 12  # Tasks, after which a statement that is still not reached gets half as many.
_ALWAYS_RECORDED, _THEN_ONE_IN = 24, 3  # Tasks. Recording slows the target down.


@dataclass(frozen=True)
class AimedRun(Driver):
    goals: list[Goal]
    corpus: tuple[Trace, ...] = ()

    def configurations(self, loaded: LoadedTarget, selection: Selection) -> list[Configuration]:
        """A rare feature is drawn only if it is named, as its old faults take long to excuse."""
        named = {f for f in Feature if any(goal.hints.names(f) for goal in self.goals)}
        aimed = []
        for each in loaded.configurations(selection):
            unnamed = set(each.rare_features).difference(named, each.sure_features)
            features = tuple(f for f in each.features if f not in unnamed)
            rare = tuple(f for f in each.rare_features if f not in unnamed)
            aimed.append(replace(each, features=features, rare_features=rare))
        return aimed

    def tasks(self, shares: Shares, so_far: Statistics) -> Iterator[Task]:
        bearings, budget = Bearings(self.goals), _Budget(shares)
        for number, task in enumerate(self._tasks(shares, so_far, bearings)):
            task.records |= number < _ALWAYS_RECORDED or number % _THEN_ONE_IN == 0
            budget.offer(task.configuration, so_far)
            yield task
            while so_far.passages:
                bearings.note(so_far.passages.pop(0))
            so_far.corpus = {}
            for goal, passage in bearings.worth_keeping():
                so_far.corpus.setdefault(passage.trace, folder_of(goal))

    def _tasks(self, shares: Shares, so_far: Statistics, bearings: Bearings) -> Iterator[Task]:
        waypoints, random = bearings.waypoints, Random(shares.seed)
        fresh_steps, done = Counter[Configuration](), Counter[Configuration]()
        sought_for, spent_on = Counter[Waypoint](), Counter[Waypoint]()
        for trace in self.corpus:
            if each := next((c for c in shares.costs if _is_within(trace, c)), None):
                job = partial(sequences.again, waypoints=waypoints, trace=trace)
                yield Task(job, each, len(trace.steps))
        while True:
            sought = min(bearings.unreached(), key=lambda g: sought_for[g.way[0]], default=None)
            if sought and random.random() < _SEEKING / (1 + sought_for.total() / _PATIENCE) ** 0.5:
                sought_for[sought.way[0]] += 1
                yield _seek(sought, shares, bearings, random)
                continue
            fronts = bearings.fronts()
            promise = [_promise(front, spent_on[front.waypoint]) for front in fronts]
            if random.random() < _GOING_ON * max(promise, default=0):
                [front] = random.choices(fronts, [each**2 for each in promise])
                spent_on[front.waypoint] += 1
                start = random.choice(bearings.passages[front.waypoint])
                job = partial(sequences.going_on, waypoints=waypoints, start=start.trace)
                yield Task(job, start.configuration, task_steps(shares, start.configuration, False))
                continue
            chosen = _furthest_behind(shares, bearings, fresh_steps)
            task = next_task(shares, chosen, done[chosen])
            fresh_steps[chosen] += int(task.step_count)
            done[chosen] += 1
            # A machine's sequences tell nothing of the waypoints, so none runs at first.
            if task.job is not run_machine or done.total() < _ALWAYS_RECORDED:
                task.job = partial(sequences.fresh, waypoints=waypoints)
            yield task


def _seek(goal: Goal, shares: Shares, bearings: Bearings, random: Random) -> Task:
    """One sequence, so that the next can learn from it."""
    configurations = [c for c in shares.costs if shares.steps_left[c] > 0] or list(shares.costs)
    of_layer = Counter[str]()
    for each in configurations:
        of_layer[each.layer] += shares.weights[each]  # type: ignore[assignment]
    weights = [
        shares.weights[c] / of_layer[c.layer] * goal.hints.preference(c) * chance**3
        for c, chance in zip(configurations, bearings.chances(goal, configurations), strict=True)
    ]
    [chosen] = random.choices(configurations, weights)
    job = partial(sequences.hinted, waypoints=bearings.waypoints, hints=goal.hints)
    return Task(job, chosen, task_steps(shares, chosen, is_first=True), records=True)


def _promise(front: Front, tasks_spent: int) -> float:
    """Up to 1. There is no use in going on from what most sequences do anyway."""
    return (1 - front.rate) / (1 if front.is_goal else 1 + tasks_spent / _PATIENCE)


def _furthest_behind(
    shares: Shares, bearings: Bearings, steps: Counter[Configuration]
) -> Configuration:
    relevance, untried = bearings.relevance(shares.costs), set(bearings.untried(shares.costs))

    def turn(each: Configuration) -> tuple[bool, bool, float]:
        after_next = steps[each] + task_steps(shares, each, not steps[each]) / 2
        is_tried = each not in untried or steps[each] > 0
        due = shares.weights[each] * relevance[each]
        return shares.steps_left[each] <= 0, is_tried, after_next / due

    return min(shares.costs, key=turn)


def _is_within(trace: Trace, each: Configuration) -> bool:
    """Whether that configuration could have drawn the trace's setup."""
    setup, geometry = trace.setup, trace.setup.geometry
    shape = setup.layer, geometry.variant, geometry.page_size, setup.options
    features = set(each.features)
    has_features = (
        geometry.features == features if each.forces_features else geometry.features <= features
    )
    is_alike = shape == (each.layer, each.variant, each.page_size, each.options)
    return is_alike and has_features and not any(each.sizes)


class _Budget:
    """A fixed amount of work is pooled, so that it takes as long wherever its steps go."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._work = sum(steps * self._cost(c) for c, steps in shares.steps_left.items())
        shares.steps_left = dict.fromkeys(shares.costs, math.inf)

    def offer(self, configuration: Configuration, so_far: Statistics) -> None:
        """Sets the steps that the search would end at, if all the rest went there."""
        if math.isfinite(self._work):
            done = sum(steps * self._cost(c) for c, steps in so_far.steps_by_configuration.items())
            self._shares.steps = so_far.steps + (self._work - done) // self._cost(configuration)
            if done:
                self._shares.steps_expected = so_far.steps * self._work / done

    def _cost(self, configuration: Configuration) -> float:
        return self._shares.costs[configuration] * layer_named(configuration.layer).step_cost
