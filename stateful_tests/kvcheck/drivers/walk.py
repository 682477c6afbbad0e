"""One generated sequence, a step at a time, from whatever source of choices."""

from collections.abc import Callable, Container, Iterator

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

    def drain(self) -> Iterator[list[Failure]]:
        """Give everything back, a step at a time, so that no fault stays out of sight."""
        for command in self._generator.drain():
            if self.lockstep.ended:
                return
            yield self._take(command) or []

    def _take_first_legal(self, propose: Callable[[], Command | None]) -> list[Failure]:
        for _ in range(_ATTEMPTS):
            if (command := propose()) is not None and (failures := self._take(command)) is not None:
                return failures
        return []

    def _take(self, command: Command) -> list[Failure] | None:
        """None if it is illegal, or left out."""
        try:
            self.lockstep.check(command)
        except Illegal:
            return None
        situation = self.lockstep.situation(command)
        if Exclusion(command.verb, situation) in self._excluded:
            return None
        return self.lockstep.step(command, situation)
