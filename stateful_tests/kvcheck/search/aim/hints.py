"""What the clues to a statement suggest, in the words that the engines use for each thing."""

from dataclasses import dataclass, replace
from functools import cached_property

from kvcheck.layers import layer_named
from kvcheck.lockstep.choices import Choices
from kvcheck.lockstep.generator import Focus
from kvcheck.model.configuration import Configuration
from kvcheck.search.aim.clues import Clues
from kvoracle import Feature, Variant

_FEATURES = {
    Feature.HOST: "hi ?cache|hierarchical|host (?:pool|node|value|ind|lock)|back ?up|load back|"
    "write (?:through|back)|storage|prefetch",
    Feature.BIGRAM: "bigram|eagle",
    Feature.OVERLAP: "overlap|async|in ?flight|placeholder",
    Feature.STREAMING: "session",
    Feature.PRIORITY: "priorit",
    Feature.MAMBA: "mamba|ssm|recurrent|ping pong",
    Feature.SPECULATION: r"spec\b|speculat|draft|eagle|lookahead",
    Feature.TRANSFER: r"connector|remote|recv|loads?\b|transfer|disagg|prealloc|external",
}
_VARIANTS = {
    Variant.HYBRID: "swa|window|hybrid|tombstone",
    Variant.PURE_SWA: "(?:pure|all) swa",
}
_LAYERS = {"allocator": "allocator", "cache": "radix|tree|mem cache", "scheduler": "sched|batch"}
_CROWDING = "retract|preempt|victim|evict|oom|out of mem|decode mem"
_PREFERENCE = 20  # For a layer or a variant that the nearest clue names.
_TRUST = 0.9  # Of the sequences that follow the nearest clue. A condition may be a negation.


@dataclass(frozen=True)
class Hints:
    clues: Clues

    @cached_property
    def _layers_and_variants(self) -> dict[str, float]:
        weights = {
            name: self.clues.weight_of(words) for name, words in (_LAYERS | _VARIANTS).items()
        }
        weights[Variant.PURE_SWA] *= 2  # Whatever names it also names a window.
        return weights

    def preference(self, configuration: Configuration) -> float:
        weights = self._layers_and_variants
        named = weights.get(configuration.layer, 0) + weights.get(configuration.variant, 0)
        return float(_PREFERENCE**named)

    def names(self, feature: Feature) -> bool:
        return self.clues.weight_of(_FEATURES[feature]) > 0

    def lean(self, configuration: Configuration, choices: Choices) -> Configuration:
        """With some of the features and settings that are named made certain."""
        features = [f for f in configuration.features if self._follows(_FEATURES[f], choices)]
        settings = [
            each._replace(sequences=each.out_of) if self._follows(_of(each.name), choices) else each
            for each in configuration.settings
        ]
        return replace(
            configuration,
            sure_features=(*configuration.sure_features, *features),
            settings=tuple(settings),
        )

    def focus(self, layer: str, choices: Choices) -> Focus:
        kinds = layer_named(layer).syntax.kinds.values()
        favoured = tuple(kind for kind in kinds if self._follows(_of(kind.verb), choices))
        return Focus(favoured, self._follows(_CROWDING, choices))

    def _follows(self, pattern: str, choices: Choices) -> bool:
        return choices.below(100) < 100 * _TRUST * self.clues.weight_of(pattern)


def _of(name: str) -> str:
    """The pattern for a setting or a command."""
    return name.removeprefix("enable_").replace("_", " ")
