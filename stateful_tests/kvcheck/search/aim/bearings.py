"""Which configurations and sequences have come nearest to each changed statement."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvcheck.model.configuration import Configuration
from kvcheck.model.statistics import Origin, Passage
from kvcheck.search.aim.waypoints import Goal, Waypoint
from kvcheck.search.change.statements import MODULE

Facet = tuple[str, object]  # Such as ("variant", "hybrid").

_KEPT = 12  # Sequences, for each waypoint.
_MOST_FRONTS = 32  # The rarest, of a large change.
_LEAST_RELEVANCE = 0.04  # A change can break what never runs its lines.
_DOUBT = 0.5  # In sequences: how much an untried facet is trusted to pass.


class Front(NamedTuple):
    """The furthest that any sequence has got towards a goal."""

    waypoint: Waypoint
    is_goal: bool
    rate: float  # Of the fresh sequences that pass it, in the layer where most do.


class Bearings:
    def __init__(self, goals: list[Goal]) -> None:
        self._goals = goals
        self.waypoints = list(dict.fromkeys(point for goal in goals for point in goal.way))
        self.passages: dict[Waypoint, deque[Passage]] = {}
        self._tries = Counter[Facet]()
        self._passes = defaultdict[Waypoint, Counter[Facet]](Counter)
        # The same by layer, for fresh sequences alone.
        self._fresh_tries = Counter[str]()
        self._fresh_passes = defaultdict[Waypoint, Counter[str]](Counter)

    def note(self, passage: Passage) -> None:
        """A derived sequence counts in no rate, and the others push it out."""
        is_new = passage.origin is not Origin.DERIVED
        facets = _facets(passage.configuration) if is_new else []
        layers = [passage.configuration.layer] if passage.origin is Origin.FRESH else []
        self._tries.update(facets)
        self._fresh_tries.update(layers)
        for waypoint in (self.waypoints[index] for index in passage.waypoints):
            self._passes[waypoint].update(facets)
            self._fresh_passes[waypoint].update(layers)
            kept = self.passages.setdefault(waypoint, deque(maxlen=_KEPT))
            if is_new or len(kept) < _KEPT:
                kept.append(passage)

    def untried(self, configurations: Iterable[Configuration]) -> list[Configuration]:
        """Those with a facet that may be the only way to a goal, such as a kernel's interpreter."""
        if all(goal.function == MODULE or goal.way[0] in self.passages for goal in self._goals):
            return [c for c in configurations if not self._tries["layer", c.layer]]
        return [c for c in configurations if not all(self._tries[f] for f in _facets(c))]

    def unreached(self) -> list[Goal]:
        return [g for g in self._goals if g.function != MODULE and g.way[0] not in self.passages]

    def chances(self, goal: Goal, configurations: Iterable[Configuration]) -> list[float]:
        """How likely each is to get as far towards that goal as any sequence has, up to 1."""
        point = self._furthest(goal)
        by_facet = self._by_facet(point) if point else {}
        # Until its file has run, only the layers that have failed to run it are known.
        by_facet |= (
            {} if point else {f: _DOUBT**n for f, n in self._tries.items() if f[0] == "layer"}
        )
        return [min(by_facet.get(facet, 1.0) for facet in _facets(c)) for c in configurations]

    def fronts(self) -> list[Front]:
        found = {
            Front(point, point == goal.way[0], self._fresh_rate(point)): None
            for goal in self._goals
            if (point := self._furthest(goal))
        }
        return sorted(found, key=lambda front: front.rate)[:_MOST_FRONTS]

    def relevance(self, configurations: Iterable[Configuration]) -> dict[Configuration, float]:
        """Up to 1, as a mean over the fronts. For one, the facet that passes least decides."""
        by_front = [self._by_facet(front.waypoint) for front in self.fronts()]
        # What is set as a module loads may be used anywhere.
        if not by_front or any(g.function == MODULE and not self._furthest(g) for g in self._goals):
            by_front.append({})
        relevance = {}
        for each in configurations:
            facets = _facets(each)
            total = sum(min(of.get(facet, 1.0) for facet in facets) for of in by_front)
            relevance[each] = max(_LEAST_RELEVANCE, total / len(by_front))
        return relevance

    def worth_keeping(self) -> Iterator[tuple[Goal, Passage]]:
        """Those that ran a changed statement, the rarest statement's first."""
        reached = (goal for goal in self._goals if goal.way[0] in self.passages)
        for goal in sorted(reached, key=lambda goal: self._passes[goal.way[0]].total()):
            yield from ((goal, passage) for passage in list(self.passages[goal.way[0]])[:2])

    def _furthest(self, goal: Goal) -> Waypoint | None:
        return next((point for point in goal.way if point in self.passages), None)

    def _fresh_rate(self, waypoint: Waypoint) -> float:
        passes = self._fresh_passes[waypoint].items()
        return max((n / (self._fresh_tries[layer] + _DOUBT) for layer, n in passes), default=0.0)

    def _best_rates(self, waypoint: Waypoint) -> dict[str, float]:
        best: dict[str, float] = {}
        for facet, passes in self._passes[waypoint].items():
            best[facet[0]] = max(best.get(facet[0], 0), passes / (self._tries[facet] + _DOUBT))
        return best

    def _by_facet(self, waypoint: Waypoint) -> dict[Facet, float]:
        """How often each passes, against the best of its kind."""
        best, passes = self._best_rates(waypoint), self._passes[waypoint]
        return {
            facet: min(1, (passes[facet] + _DOUBT) / (tries * best.get(facet[0], 0) + _DOUBT))
            for facet, tries in self._tries.items()
            # A lower layer's short sequences pass less often, but it has more ways to pass.
            if not (facet[0] == "layer" and passes[facet])
        }


def _facets(configuration: Configuration) -> list[Facet]:
    """All but the layer are compared only within their layer."""
    layer = configuration.layer
    own = ("variant", configuration.variant), ("page size", configuration.page_size)
    return [("layer", layer), *((f"{layer} {n}", v) for n, v in (*own, *configuration.options))]
