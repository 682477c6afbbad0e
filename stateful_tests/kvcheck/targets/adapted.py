"""A `protocol.Engine` as a target."""

from collections.abc import Sequence
from itertools import product, starmap
from typing import Any

import numpy as np
from torch import Tensor

from kvcheck import protocol
from kvcheck.errors import CheckError, StartUpRefused
from kvcheck.layers import adaptable_layers, layer_named
from kvcheck.lockstep.conformance import (
    AdapterFault,
    Malformed,
    number,
    numbers,
    offered_methods,
    reading,
)
from kvcheck.lockstep.monitor import Monitor
from kvcheck.model.configuration import Configuration, DrawnSetting, Options, Setup
from kvcheck.sync.observer import suspended
from kvcheck.targets.target import Target
from kvoracle import Feature, Geometry, Variant


def _probe(layer: str, variant: Variant, page_size: int, options: Options) -> Setup:
    """A small setup, for a question that the sizes do not bear on."""
    window = page_size * (layer_named(layer).has_window and variant is not Variant.SINGLE)
    geometry = Geometry(variant, page_size, 4, 4 * (variant is Variant.HYBRID), window)
    return Setup(layer, geometry, options)


class Adapted(Target):
    def __init__(self, name: str, device: str, engine: protocol.Engine) -> None:
        super().__init__(name, device)
        if not isinstance(engine.name, str):
            raise AdapterFault(engine, ".name must be a string")
        self.engine_name = engine.name or name
        self._engine = engine
        self._monitor = Monitor(device)
        offered = offered_methods(engine, protocol.Engine)
        self._adaptable = names = [layer.name for layer in adaptable_layers()]
        self.layers = tuple(layer for layer in names if layer in offered)
        self.adapted_layers = self.layers
        if not self.layers:
            raise AdapterFault(engine, f" has none of the methods {', '.join(names)}")
        try:
            self.page_sizes = tuple(numbers(engine.page_sizes, "page_sizes"))
            self._first_page = number(engine.first_page, "first_page")
        except Malformed as error:
            raise AdapterFault(engine, f" has {error}") from error
        if min(self.page_sizes, default=0) < 1:
            raise AdapterFault(engine, ".page_sizes must list sizes of 1 or more")
        self._features = {layer: self._declared_features(layer) for layer in names}
        self._options = {layer: self._declared(f"{layer}_options") for layer in names}
        self._settings = {layer: self._declared(f"{layer}_settings") for layer in names}
        declared = *self._options.values(), *self._settings.values()
        self.option_values = values = dict[str, tuple[str, ...]]()
        for name, own in (item for each in declared for item in each.items()):
            values[name] = tuple(dict.fromkeys(values.get(name, ()) + own))

    def why_unsupported(self, layer: str, variant: Variant, page_size: int) -> str | None:
        if self._builds(layer, variant, page_size):
            return None
        shapes = product(Variant, {page_size, *self.page_sizes})
        if not any(self._builds(layer, v, size) for v, size in shapes if v.allows(size)):
            complaint = f".{layer}() returns None for every variant and page size: has it a return?"
            raise AdapterFault(self._engine, complaint)
        return f"its {layer}() returns None"

    def searched_options(
        self, layer: str, variant: Variant, page_size: int
    ) -> dict[str, tuple[str, ...]]:
        return self._options[layer]

    def features(self, configuration: Configuration) -> tuple[Feature, ...]:
        return self._features[configuration.layer]

    def drawn_settings(self, configuration: Configuration) -> tuple[DrawnSetting, ...]:
        return tuple(starmap(DrawnSetting, self._settings[configuration.layer].items()))

    def step_cost(self, configuration: Configuration) -> float:
        c = configuration
        with reading(self._engine, "weight"):
            spec = self._spec(_probe(c.layer, c.variant, c.page_size, c.options))
            weight = self._engine.weight(c.layer, spec)
            if not isinstance(weight, int | float) or not 0.1 <= weight <= 1:
                raise Malformed(f"{weight!r}, not a number from 0.1 to 1")
        return 1 / weight

    def build(self, setup: Setup) -> Any:
        if (adapter := self._call(setup)) is None:
            complaint = f".{setup.layer}() may return None by variant and page size alone"
            raise AdapterFault(self._engine, complaint)
        layer = layer_named(setup.layer)
        assert layer.protocol is not None
        assert layer.adapt is not None
        offered = offered_methods(adapter, layer.protocol)
        for feature, needed in layer.protocol_features.items():
            if feature in self._features[setup.layer] and needed not in {None, *offered}:
                raise AdapterFault(adapter, f" lacks the method {needed}, which {feature} needs")
        with suspended():  # It reads the new pools.
            return layer.adapt(adapter, offered, setup.geometry, self._first_page)

    def details(self) -> dict[str, Any]:
        with reading(self._engine, "details"):
            details = {str(name): str(text) for name, text in self._engine.details().items()}
        if lacking := [layer for layer in self._adaptable if layer not in self.layers]:
            reasons = (f"the {layer} layer, as the adapter has no {layer}()" for layer in lacking)
            details["not_checked"] = "; ".join(reasons)
        if shift := self._first_page - 1:
            details["numbering"] = f"page N in this report is the engine's page N{shift:+}"
        return details

    def _builds(self, layer: str, variant: Variant, page_size: int) -> bool:
        options = tuple((name, values[0]) for name, values in self._options[layer].items())
        setup = _probe(layer, variant, page_size, options)
        try:
            return self._monitor.build(self.name, self._call, setup) is not None
        except StartUpRefused:  # Only these small sizes.
            return True

    def _call(self, setup: Setup) -> Any:
        try:
            return getattr(self._engine, setup.layer)(self._spec(setup))
        except TypeError as error:
            if "abstract method" in str(error):
                raise CheckError(f"a fault of the adapter: {error}") from error
            raise

    def _spec(self, setup: Setup) -> protocol.Spec:
        geometry = setup.geometry
        return protocol.Spec(
            variant=geometry.variant.value,
            page_size=geometry.page_size,
            pages=geometry.pages,
            swa_pages=geometry.swa_pages,
            window=geometry.window,
            row_count=geometry.row_count,
            row_length=geometry.row_length,
            features=frozenset(feature.value for feature in geometry.features),
            options=setup.all_options,
            place=self._place,
        )

    def _place(self, values: Sequence[int]) -> Tensor:
        return self._monitor.place(np.array(values, np.int64))

    def _declared_features(self, layer: str) -> tuple[Feature, ...]:
        known = layer_named(layer).protocol_features
        name = f"{layer}_features" if hasattr(self._engine, f"{layer}_features") else "features"
        declared = getattr(self._engine, name) if known else ()
        if isinstance(declared, str) or not set(declared) <= set(known):
            raise AdapterFault(self._engine, f".{name} must be a list from {', '.join(known)}")
        return tuple(feature for feature in known if feature in declared)

    def _declared(self, attribute: str) -> dict[str, tuple[str, ...]]:
        options = getattr(self._engine, attribute, {})
        for values in options.values():
            if isinstance(values, str) or {type(value) for value in values} != {str}:
                raise AdapterFault(self._engine, f".{attribute} must give lists of strings")
        return {name: tuple(values) for name, values in options.items()}
