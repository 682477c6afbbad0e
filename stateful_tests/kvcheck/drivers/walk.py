"""One generated sequence, a step at a time, from whatever source of choices."""

from collections.abc import Callable, Container

from kvcheck.bench import Bench
from kvcheck.configuration import Configuration, Setup
from kvcheck.failures import Exclusion, Failure
from kvcheck.layers import LAYERS
from kvcheck.picks import Picks
from kvoracle import Illegal
from kvoracle.commands import Command

_ATTEMPTS = 24


class Walk:
    def __init__(
        self,
        bench: Bench,
        configuration: Configuration,
        picks: Picks,
        excluded: Container[Exclusion] = (),
    ) -> None:
        layer = LAYERS[configuration.layer]
        geometry = layer.draw_geometry(configuration, picks)
        self.lockstep = bench.start(Setup(configuration.layer, geometry, configuration.options))
        self._generator = layer.generator(self.lockstep)
        self._excluded = excluded
        # Swarm testing: each sequence drops some moves and favours others, which reaches states
        # that an even mix keeps undoing.
        self._deck = [
            move.propose
            for move in self._generator.moves()
            for _ in range(move.weight * picks.one_of((1, 1, 3, 0) if move.optional else (1, 2)))
        ]

    def step(self, picks: Picks) -> list[Failure]:
        """Do something that a legal caller might."""
        return self._take_first_legal(lambda: picks.one_of(self._deck)(picks))

    def breach(self, picks: Picks) -> list[Failure]:
        """Break exactly one contract, if this state allows it."""
        return self._take_first_legal(lambda: self._generator.propose_breach(picks))

    def _take_first_legal(self, propose: Callable[[], Command | None]) -> list[Failure]:
        for _ in range(_ATTEMPTS):
            if (command := propose()) is None:
                continue
            try:
                self.lockstep.check(command)
            except Illegal:
                continue
            situation = self.lockstep.situation(command)
            if Exclusion(command.verb, situation) not in self._excluded:
                return self.lockstep.step(command, situation)
        return []
