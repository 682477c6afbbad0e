"""Random sequences from a plain seed, which are quicker than a machine's."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain, islice

from kvcheck.drivers.driver import TaskContext
from kvcheck.errors import CheckError, StartUpRefused
from kvcheck.layers import layer_named
from kvcheck.lockstep.choices import Choices, SeededChoices
from kvcheck.lockstep.generator import Focus, Propose, Proposer, draw_settings
from kvcheck.lockstep.step import LIGHT_STEPS, Lockstep
from kvcheck.model.configuration import Configuration, Setup
from kvcheck.model.failure import Exclusion, Failure, Situation
from kvcheck.model.trace import Steps
from kvcheck.targets.loaded import LoadedTarget
from kvoracle.commands import Command

_ATTEMPTS = 24
_FAVOUR = 3
_START_UPS = 60  # In a row that the engine may refuse.
_TIGHTEST_OF = 3  # Setups, for a sequence that is to be crowded.
_AVOIDED_ODDS = 6  # One in so many is kept of the setups that are to be avoided.
_STEPS_PER_WEIGHTING = 200  # So that a long sequence sees the commands that were dropped at first.


class NoSetupAccepted(CheckError):
    """The engine's start-up has refused every one that was drawn."""


class RandomSequence:
    def __init__(
        self,
        loaded: LoadedTarget,
        configuration: Configuration,
        choices: Choices,
        excluded: Container[Exclusion] = (),
        watched: bool = True,
        focus: Focus = Focus(),  # noqa: B008
        avoided: Iterable[frozenset[str]] = (),
        setup: Setup | None = None,
    ) -> None:
        """It draws a setup unless it is given one, which the engine's start-up may refuse."""
        self._loaded = loaded
        self._layer = layer = layer_named(configuration.layer)
        self.lockstep = (
            loaded.start(setup, watched)
            if setup
            else _start(loaded, configuration, choices, watched, avoided, focus)
        )
        self._generator = layer.generator(self.lockstep.oracle)
        self._choices, self._excluded, self._focus = choices, excluded, focus
        self._generator.crowds = focus.crowds
        self._breaks_contracts = configuration.breaks_contracts
        self.reweight()

    def run(
        self,
        length: int,
        is_spent: Callable[[], bool] = lambda: False,
        breach_odds: int = 10,
        opening: Steps = (),
    ) -> Iterator[Failure]:
        """That many steps, and then those that give everything back.

        It begins with those of `opening` that are legal.
        """
        self._generator.skip_names(2 * len(opening))
        own = self._steps(length - len(opening), is_spent, breach_odds)
        lockstep, steps = self.lockstep, chain(self._each_allowed(opening, is_spent), own)
        if not (self._layer.has_light_steps and lockstep.setup.is_large):
            yield from chain.from_iterable(steps)
            return
        lockstep.light_steps = math.inf
        while batch := list(islice(steps, LIGHT_STEPS)):
            failures = [*chain.from_iterable(batch)]
            if lockstep.steps and not lockstep.ended:
                failures += lockstep.compare_whole()
            yield from map(self._at_its_step, failures)

    def _at_its_step(self, failure: Failure) -> Failure:
        """A replay compares the whole at each of its last steps, so it sees where a fault began."""
        replayed = self._loaded.replay(failure.trace).failures if failure.ends_sequence else []
        return next((each for each in replayed if each.ends_sequence), failure)

    def _steps(
        self, length: int, is_spent: Callable[[], bool], breach_odds: int
    ) -> Iterator[list[Failure]]:
        for number in range(1, length + 1):
            if self.lockstep.ended or is_spent():
                return
            breaches = self._breaks_contracts and self._choices.one_in(breach_odds)
            yield self._take(
                self._legal(self._generator.propose_breach) if breaches else self.choose()
            )
            if number % _STEPS_PER_WEIGHTING == 0:
                self.reweight()
        yield from self._each_allowed(self._generator.drain(), is_spent)

    def _each_allowed(
        self, commands: Iterable[Command], is_spent: Callable[[], bool]
    ) -> Iterator[list[Failure]]:
        for command in commands:
            if self.lockstep.ended or is_spent():
                return
            if (
                situation := self.lockstep.situation_if_allowed(command, self._excluded)
            ) is not None:
                yield self.lockstep.step(command, situation)

    def reweight(self) -> None:
        """Swarm testing: drop some commands and favour others, as an even mix stays shallow.

        Half of the time, those that lead to one hard case are among the favoured.
        """
        choices, features = self._choices, self.lockstep.setup.geometry.features
        cases = [case for case in self._layer.hard_cases if case.is_possible_with(features)]
        leads = choices.one_of(cases).leads if choices.one_in(2) else ()

        def weight(proposer: Proposer) -> int:
            drawn = choices.one_of((1, 1, _FAVOUR, 0) if proposer.optional else (1, 2))
            is_favoured = proposer.kind in (*leads, *self._focus.favoured)
            return proposer.weight * (_FAVOUR if is_favoured else drawn)

        offered = [each for each in self._generator.proposers() if self.lockstep.offers(each.kind)]
        self._weighted = [each.propose for each in offered for _ in range(weight(each))]

    def step(self) -> list[Failure]:
        return self._take(self.choose())

    def choose(self) -> tuple[Command, Situation] | None:
        """Draws up to `lookahead` legal commands, and prefers one that reaches a new hard case."""
        lockstep = self.lockstep
        if (chosen := self._legal(self._propose)) is None:
            return None
        for _ in range(0 if lockstep.light_steps else self._layer.lookahead - 1):
            other = self._legal(self._propose)
            if other and not lockstep.reached.issuperset(lockstep.hard_cases(*other)):
                return other
        return chosen

    def _take(self, chosen: tuple[Command, Situation] | None) -> list[Failure]:
        return [] if chosen is None else self.lockstep.step(*chosen)

    def _propose(self, choices: Choices) -> Command | None:
        return choices.one_of(self._weighted)(choices)

    def _legal(self, propose: Propose) -> tuple[Command, Situation] | None:
        for _ in range(_ATTEMPTS):
            if (command := propose(self._choices)) is None:
                continue
            if (
                situation := self.lockstep.situation_if_allowed(command, self._excluded)
            ) is not None:
                return command, situation
        return None


def draw_setup(configuration: Configuration, choices: Choices) -> Setup:
    geometry = layer_named(configuration.layer).draw_geometry(configuration, choices)
    settings = draw_settings(configuration, geometry, choices)
    return Setup(configuration.layer, geometry, configuration.options, settings)


def _start(
    loaded: LoadedTarget,
    configuration: Configuration,
    choices: Choices,
    watched: bool,
    avoided: Iterable[frozenset[str]],
    focus: Focus,
) -> Lockstep:
    """Draws setups until the engine's own start-up accepts one."""
    refusals = Counter[str]()
    while refusals.total() < _START_UPS:
        drawn = (
            draw_setup(configuration, choices) for _ in range(_TIGHTEST_OF if focus.crowds else 1)
        )
        setup = min(drawn, key=lambda each: each.geometry.pages)
        if any(each <= setup.switches for each in avoided) and not choices.one_in(_AVOIDED_ODDS):
            continue
        try:
            return loaded.start(setup, watched)
        except StartUpRefused as refusal:
            refusals[str(refusal)] += 1
    forced = ", ".join(configuration.features) or "no feature"
    what = f"{configuration} with {forced}" if configuration.forces_features else configuration
    raise NoSetupAccepted(f"cannot check {what}: {refusals.most_common(1)[0][0]}")


def run_sequences(context: TaskContext, *, length: int) -> None:
    for sequence in sequences_of(context):
        for failure in sequence.run(length, context.is_spent):
            context.report(failure)


def sequences_of(context: TaskContext) -> Iterator[RandomSequence]:
    """Run each before taking the next."""
    task, steps_before = context.task, -1
    choices = SeededChoices(task.seed)
    # A sequence that takes no step shows that every command is being left out.
    while not context.is_spent() and context.step_count > steps_before:
        steps_before = context.step_count
        yield RandomSequence(
            context.loaded,
            task.configuration,
            choices,
            task.excluded,
            task.watched,
            avoided=task.avoided,
        )
