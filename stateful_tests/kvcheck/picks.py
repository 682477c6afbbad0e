"""The source of every choice that a generator makes."""

from collections.abc import Sequence
from hashlib import blake2b
from random import Random
from typing import TypeVar

T = TypeVar("T")


class Picks:
    """Reads choices off a string of bytes. Zeros give the simplest, so the bytes shrink well."""

    def __init__(self, entropy: bytes) -> None:
        self._bytes = entropy
        self._next = 0

    def below(self, limit: int) -> int:
        value, reach = self._byte(), 256
        while reach < limit * 4:  # Enough spare range that no choice is much likelier.
            value, reach = value * 256 + self._byte(), reach * 256
        return value % limit

    def between(self, low: int, high: int) -> int:
        """Both ends included."""
        return low + self.below(high - low + 1)

    def one_in(self, odds: int) -> bool:
        return self.below(odds) == odds - 1

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[self.below(len(choices))]

    def some_of(self, choices: Sequence[T], count: int) -> list[T]:
        """Distinct ones, in any order."""
        left = list(choices)
        return [left.pop(self.below(len(left))) for _ in range(min(count, len(left)))]

    def _byte(self) -> int:
        if self._next == len(self._bytes):
            self._bytes, self._next = blake2b(self._bytes).digest(), 0
        self._next += 1
        return self._bytes[self._next - 1]


class SeededPicks(Picks):
    """Endless, and several times quicker."""

    def __init__(self, seed: int) -> None:
        self._random = Random(seed).random

    def below(self, limit: int) -> int:
        return int(self._random() * limit)

    def one_in(self, odds: int) -> bool:
        return self._random() * odds < 1

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[int(self._random() * len(choices))]
