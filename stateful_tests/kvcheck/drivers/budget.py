"""How much searching there is to be, and how it is divided among configurations."""

import math
from collections import Counter
from dataclasses import dataclass

from kvcheck.layers import layer_named
from kvcheck.model.configuration import Configuration

STEPS_PER_WEIGHT = 1500  # The default step count, for each unit of a variant's weight.


@dataclass(frozen=True)
class Budget:
    seconds: float = math.inf
    steps: float = math.inf
    # Or a multiple of the default step count, which is per layer, variant and SGLang tree core.
    work: float = math.inf


class Shares:
    """How a budget is divided: by what steps cost, and not by the clock, so that a seed repeats."""

    def __init__(self, costs: dict[Configuration, float], budget: Budget, seed: int) -> None:
        self.costs, self.seed = costs, seed
        self.weights = {c: weight_of(c) / cost for c, cost in costs.items()}
        self.steps_left = dict.fromkeys(costs, math.inf)
        self.steps = budget.steps  # In all.
        if math.isfinite(budget.work):
            self.weights = _fixed_work(costs, budget.work)
            self.steps_left = dict(self.weights)
            self.steps = sum(self.steps_left.values())
        self.steps_expected = self.steps  # For the progress display.
        self.fair_share = self.steps / len(costs)


class RoundRobin:
    """Gives the next task to the configuration that is furthest behind its share."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._spent = dict.fromkeys(shares.costs, 0.0)
        self._turns: Counter[str] = Counter()

    def next(self) -> Configuration:
        """Among equals the layers alternate, so that a short search reaches each."""
        costs, steps_left = self._shares.costs, self._shares.steps_left
        return min(
            self._spent,
            key=lambda c: (steps_left[c] <= 0, self._spent[c], self._turns[c.layer], costs[c]),
        )

    def charge(self, configuration: Configuration, step_count: float) -> None:
        self._spent[configuration] += step_count / self._shares.weights[configuration]
        self._turns[configuration.layer] += 1


def weight_of(configuration: Configuration) -> int:
    return layer_named(configuration.layer).weights[configuration.variant]


def _fixed_work(costs: dict[Configuration, float], work: float) -> dict[Configuration, float]:
    """The steps of each. Within a layer, variant and core, the quicker ones get more."""
    parts = _parts(list(costs))
    speeds: dict[object, float] = dict.fromkeys(parts.values(), 0.0)
    for configuration, cost in costs.items():
        speeds[parts[configuration]] += 1 / cost
    return {
        c: math.ceil(work * STEPS_PER_WEIGHT * weight_of(c) / cost / speeds[parts[c]] - 1e-9)
        for c, cost in costs.items()
    }


def _parts(configurations: list[Configuration]) -> dict[Configuration, object]:
    """The layer, variant and tree core of each. One with no core is counted with the first core."""
    cores = {c: dict(c.options).get("core") for c in configurations}
    first = next(filter(None, cores.values()), None)
    return {c: (c.layer, c.variant, core or first) for c, core in cores.items()}
