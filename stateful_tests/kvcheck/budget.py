"""How much searching there is to be, and whose turn it is."""

import math
from dataclasses import dataclass

from kvcheck.configuration import Configuration
from kvoracle import Variant

# A hybrid has more to get wrong, and the all-SWA variant has only one page size to show it at.
SHARES = {Variant.HYBRID: 4, Variant.SINGLE: 1, Variant.PURE_SWA: 3}


@dataclass(frozen=True)
class Budget:
    seconds: float = math.inf
    steps: float = math.inf
    findings: float = math.inf


class Rota:
    """Shares out steps by what they cost, and not by the clock, so that a seed repeats."""

    def __init__(self, costs: dict[Configuration, float]) -> None:
        self._costs = costs
        self.spent = dict.fromkeys(costs, 0.0)

    def whose_turn(self) -> Configuration:
        return min(self.spent, key=lambda c: (self.spent[c], self._costs[c]))

    def charge(self, configuration: Configuration, step_count: float) -> None:
        cost = step_count * self._costs[configuration]
        self.spent[configuration] += cost / SHARES[configuration.variant]
