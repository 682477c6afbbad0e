"""Situations that are hard to get right and hard to reach, as the oracle's state shows them.

Every run counts them, and generation is steered towards them. None is tied to a target or a bug.
"""

from typing import NamedTuple

from kvoracle.commands import Command


class HardCase(NamedTuple):
    name: str
    leads: tuple[type[Command], ...]  # The commands to favour in a sequence that aims for it.


class HardCases(list[HardCase]):
    """Those of one layer."""

    def define(self, name: str, *leads: type[Command]) -> str:
        self.append(HardCase(name, leads))
        return name
