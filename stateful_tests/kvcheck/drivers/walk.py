"""One generated sequence, a step at a time, from whatever source of choices."""

from collections.abc import Container, Iterator

from kvcheck.bench import Bench
from kvcheck.configuration import Configuration, Setup
from kvcheck.failures import Exclusion, Failure, Situation
from kvcheck.generator import Move, Proposer
from kvcheck.layers import LAYERS
from kvcheck.picks import Picks
from kvoracle import Illegal
from kvoracle.commands import Command

_ATTEMPTS = 24
_FAVOUR = 3


class Walk:
    def __init__(
        self,
        bench: Bench,
        configuration: Configuration,
        picks: Picks,
        excluded: Container[Exclusion] = (),
        watched: bool = True,
        favoured: tuple[type[Command], ...] = (),
    ) -> None:
        self._layer = layer = LAYERS[configuration.layer]
        setup = Setup(
            configuration.layer, layer.draw_geometry(configuration, picks), configuration.options
        )
        self.lockstep = bench.start(setup, watched)
        self._generator = layer.generator(self.lockstep)
        self._excluded = excluded
        self._favoured = favoured
        self.shuffle(picks)

    def shuffle(self, picks: Picks) -> None:
        """Swarm testing: drop some moves and favour others, to reach what an even mix undoes.

        Half of the time, those that lead to one hard case are among the favoured.
        """
        features = self.lockstep.setup.geometry.features
        cases = [case for case in self._layer.hard_cases if case.is_possible_with(features)]
        leads = picks.one_of(cases).leads if picks.one_in(2) else ()

        def emphasis(move: Move) -> int:
            drawn = picks.one_of((1, 1, _FAVOUR, 0) if move.optional else (1, 2))
            return _FAVOUR if move.kind in (*leads, *self._favoured) else drawn

        moves = self._generator.moves()
        self._deck = [move.propose for move in moves for _ in range(move.weight * emphasis(move))]

    def step(self, picks: Picks) -> list[Failure]:
        chosen = self.choose(picks)
        return [] if chosen is None else self.lockstep.step(*chosen)

    def choose(self, picks: Picks) -> tuple[Command, Situation] | None:
        """Something that a legal caller might do: of a few, one that reaches a new hard case."""
        lockstep = self.lockstep
        if (chosen := self._first_legal(self._propose, picks)) is None:
            return None
        for _ in range(self._layer.lookahead - 1):
            other = self._first_legal(self._propose, picks)
            if other and not lockstep.reached.issuperset(lockstep.hard_cases(*other)):
                return other
        return chosen

    def breach(self, picks: Picks) -> list[Failure]:
        """Break exactly one contract, if this state allows it."""
        chosen = self._first_legal(self._generator.propose_breach, picks)
        return [] if chosen is None else self.lockstep.step(*chosen)

    def drain(self) -> Iterator[list[Failure]]:
        """Give everything back, a step at a time, so that no fault stays out of sight."""
        for command in self._generator.drain():
            if self.lockstep.ended:
                return
            situation = self._situation(command)
            yield [] if situation is None else self.lockstep.step(command, situation)

    def _propose(self, picks: Picks) -> Command | None:
        return picks.one_of(self._deck)(picks)

    def _first_legal(self, propose: Proposer, picks: Picks) -> tuple[Command, Situation] | None:
        for _ in range(_ATTEMPTS):
            if (command := propose(picks)) and (situation := self._situation(command)) is not None:
                return command, situation
        return None

    def _situation(self, command: Command) -> Situation | None:
        """None if it is illegal, or left out."""
        try:
            self.lockstep.check(command)
        except Illegal:
            return None
        situation = self.lockstep.situation(command)
        return None if (command.verb, situation) in self._excluded else situation
