"""What a layer's generator offers to the drivers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from string import ascii_lowercase
from typing import NamedTuple

from kvcheck.picks import Picks
from kvoracle.commands import Command

Proposer = Callable[[Picks], Command | None]  # None where the state has nothing to act on.


class Move(NamedTuple):
    kind: type[Command]
    weight: int
    propose: Proposer
    optional: bool = True  # Whether a sequence gets anywhere without it.


class Generator(ABC):
    _names_used = 0

    @abstractmethod
    def moves(self) -> list[Move]:
        """What a legal caller does."""

    def drain(self) -> Iterator[Command]:
        """Commands that end a sequence by emptying the pools, each asked for after the last ran."""
        return iter(())

    def propose_breach(self, picks: Picks) -> Command | None:
        """A call that may break one contract."""
        return None

    def _new_name(self) -> str:
        self._names_used += 1
        return name_for(self._names_used - 1)


def name_for(number: int) -> str:
    """a to z, then a1 to z1, and so on."""
    lap, letter = divmod(number, len(ascii_lowercase))
    return f"{ascii_lowercase[letter]}{lap or ''}"
