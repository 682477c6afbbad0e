"""An aimed search's tasks, in the worker. Each sequence tells which waypoints it has passed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random

from kvcheck.drivers.driver import TaskContext
from kvcheck.drivers.run import LENGTH
from kvcheck.drivers.sequence import NoSetupAccepted, RandomSequence, draw_setup, sequences_of
from kvcheck.drivers.variations import variations
from kvcheck.errors import StartUpRefused
from kvcheck.lockstep.choices import Choices, SeededChoices
from kvcheck.model.configuration import Configuration, Setup
from kvcheck.model.statistics import Origin, Passage
from kvcheck.model.trace import Steps, Trace
from kvcheck.search.aim.hints import Hints
from kvcheck.search.aim.waypoints import Waypoint
from kvcheck.search.change import recorder

_MOST_SEQUENCES = 40  # In one task, since start-up may refuse them all.


def fresh(context: TaskContext, *, waypoints: Sequence[Waypoint]) -> None:
    for sequence in sequences_of(context):
        _run(context, sequence, waypoints, origin=Origin.FRESH)


def hinted(context: TaskContext, *, waypoints: Sequence[Waypoint], hints: Hints) -> None:
    task, choices = context.task, SeededChoices(context.task.seed)
    configuration = hints.lean(task.configuration, choices)
    focus = hints.focus(configuration.layer, choices)
    with suppress(NoSetupAccepted):  # The hints may name what start-up refuses together.
        sequence = RandomSequence(
            context.loaded, configuration, choices, task.excluded, focus=focus, avoided=task.avoided
        )
        _run(context, sequence, waypoints, origin=Origin.HINTED)


def again(context: TaskContext, *, waypoints: Sequence[Waypoint], trace: Trace) -> None:
    """One of an earlier run, whose settings this target may not have."""
    setup = context.loaded.adopt(trace.setup)[0]
    with suppress(StartUpRefused):
        sequence = _start(context, SeededChoices(context.task.seed), setup)
        _run(context, sequence, waypoints, trace.steps)


def going_on(context: TaskContext, *, waypoints: Sequence[Waypoint], start: Trace) -> None:
    """Half tell the same story a little otherwise, and half a new one with much the same setup."""
    configuration, seed = context.task.configuration, context.task.seed
    choices, varied = SeededChoices(seed), variations(start, Random(seed))
    for _ in range(_MOST_SEQUENCES):
        if context.is_spent():
            return
        opening: Steps = ()
        if choices.one_in(2):
            trace = next(varied)
            setup = start.setup if any(configuration.sizes) else trace.setup
            opening = trace.steps[: choices.between(1, len(trace.steps) * 3 // 2)]
        else:
            setup = _crossed(start.setup, configuration, choices)
        with suppress(StartUpRefused):
            _run(context, _start(context, choices, setup), waypoints, opening)


def _crossed(setup: Setup, configuration: Configuration, choices: Choices) -> Setup:
    """Its features, and most of its settings. The rest are drawn anew."""
    features = tuple(sorted(setup.geometry.features))
    other = draw_setup(replace(configuration, features=features, forces_features=True), choices)
    kept, drawn = dict(setup.settings), dict(other.settings)
    parents = {name: drawn if choices.one_in(5) else kept for name in kept | drawn}
    settings = tuple((name, parent[name]) for name, parent in parents.items() if name in parent)
    return replace(choices.one_of((setup, other)), settings=settings)


def _start(context: TaskContext, choices: Choices, setup: Setup) -> RandomSequence:
    task = context.task
    return RandomSequence(context.loaded, task.configuration, choices, task.excluded, setup=setup)


def _run(
    context: TaskContext,
    sequence: RandomSequence,
    waypoints: Sequence[Waypoint],
    opening: Steps = (),
    origin: Origin = Origin.DERIVED,
) -> None:
    lockstep = sequence.lockstep
    length = LENGTH * lockstep.layer.length_factor
    for failure in sequence.run(length, context.is_spent, opening=opening):
        context.report(failure)
    if (lines := recorder.current.take_lines()) is None or not lockstep.steps:
        return
    passed = [
        index
        for index, (file, span) in enumerate(waypoints)
        if any(number in span for number in lines.get(file, ()))
    ]
    trace = Trace(lockstep.setup, tuple(lockstep.steps[:length]))
    context.statistics.passages.append(Passage(context.task.configuration, trace, passed, origin))
