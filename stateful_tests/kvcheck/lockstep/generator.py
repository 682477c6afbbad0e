"""The one definition of each command's choices, which the machines and `soak` both draw from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from string import ascii_lowercase
from typing import NamedTuple

from kvcheck.lockstep.choices import Choices
from kvcheck.model.configuration import Configuration, Options
from kvoracle import Geometry
from kvoracle.commands import Command

Propose = Callable[[Choices], Command | None]  # None where the state has nothing to act on.


class Proposer(NamedTuple):
    kind: type[Command]
    weight: int
    propose: Propose
    optional: bool = True  # Swarm testing may drop it. False if progress depends on it.


class Focus(NamedTuple):
    """What one sequence is to have much of."""

    favoured: tuple[type[Command], ...] = ()
    crowds: bool = False  # Requests that outgrow the pools together.


class Generator(ABC):
    """Reads one oracle's state. What it proposes is only likely to be legal."""

    crowds = False  # See `Focus`.
    _names_used = 0

    @abstractmethod
    def proposers(self) -> list[Proposer]:
        """One for each kind of command that a legal caller gives."""

    def drain(self) -> Iterator[Command]:
        """Commands that empty the pools at the end. Lazy: run each before taking the next."""
        return iter(())

    def propose_breach(self, choices: Choices) -> Command | None:
        """A call that may break one contract."""
        return None

    def skip_names(self, count: int) -> None:
        """For a sequence that has begun with steps from elsewhere."""
        self._names_used += count

    def _new_name(self) -> str:
        self._names_used += 1
        return name_for(self._names_used - 1)


def draw_settings(configuration: Configuration, geometry: Geometry, choices: Choices) -> Options:
    features = (None, *geometry.features)
    drawn = {
        setting.name: choices.one_of(setting.values)
        for setting in configuration.settings
        if setting.feature in features
        if choices.below(setting.out_of) >= setting.out_of - setting.sequences
    }
    return tuple(drawn.items())


def name_for(number: int) -> str:
    """a to z, then a1 to z1, and so on."""
    lap, letter = divmod(number, len(ascii_lowercase))
    return f"{ascii_lowercase[letter]}{lap or ''}"
