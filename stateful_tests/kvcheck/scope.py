"""A small part of a layer's behaviour, which can be searched to its end."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import ClassVar

from kvcheck.configuration import Configuration
from kvoracle import Geometry
from kvoracle.commands import Command

CALLS_IN_A_GROUP = 2


class Scope(ABC):
    """Reads one oracle's state."""

    page_sizes: ClassVar[tuple[int, ...]]
    depth: ClassVar[int | None]
    limits: ClassVar[str]  # For the report.

    @staticmethod
    @abstractmethod
    def geometries(configuration: Configuration) -> list[Geometry]: ...

    @abstractmethod
    def commands(self, steps: list[Command]) -> Iterator[Command]:
        """A finite set, not all of them legal, given the steps so far."""

    @abstractmethod
    def key(self, steps: list[Command]) -> Hashable:
        """All of the oracle's state that `commands` and the judging depend on, but page numbers."""
