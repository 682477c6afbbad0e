"""A loaded target, ready to start sequences on."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, product

from kvcheck.errors import CheckError, StartUpRefused
from kvcheck.layers import layer_named
from kvcheck.lockstep.journal import Journal
from kvcheck.lockstep.monitor import Monitor
from kvcheck.lockstep.replay import Divergence, Replay, replay
from kvcheck.lockstep.step import LIGHT_STEPS, Lockstep
from kvcheck.model.configuration import Configuration, Options, Selection, Setup
from kvcheck.model.deployment import Flags
from kvcheck.model.statistics import Statistics
from kvcheck.model.trace import MAX_PAGE_SIZE, MAX_SLOTS, Trace
from kvcheck.targets.target import Target
from kvoracle import Feature, Variant
from kvoracle.commands import Command

Shape = tuple[str, Variant, int]  # A layer, a variant and a page size.


class LoadedTarget:
    def __init__(self, target: Target, journal: Journal | None = None) -> None:
        self.target = target
        self.journal = journal or Journal()
        self.monitor = Monitor(target.device, target.torch_pin)
        self.statistics = Statistics()  # Where the sequences that start from now on count.
        self.about_deployment: dict[str, object] = {}  # For the report.
        self._on_host, self._unwatched = Monitor(None), Monitor(None)
        self._unwatched.keeps_steps = False

    def start(self, setup: Setup, watched: bool = True) -> Lockstep:
        """Without the watch a step is much quicker, where the target allows that."""
        target = self.target
        if target.needs_host(setup):
            monitor, build = self._on_host, target.build_on_host
        elif watched or not target.runs_on_host or target.device == "cuda":
            monitor, build = self.monitor, target.build
        else:
            monitor, build = self._unwatched, target.build_on_host
        engine = monitor.build(target.name, build, setup)
        layer = layer_named(setup.layer)
        return layer.lockstep(layer, engine, setup, monitor, self.journal, self.statistics)

    def replay(self, trace: Trace, loosely: bool = False) -> Replay:
        """`loosely` is for a trace that was edited, or was found on another engine.

        It skips illegal steps, and lets an engine that has a loop run on to the end.
        """
        try:
            lockstep = self.start(trace.setup)
        except StartUpRefused as refusal:
            return Replay([], Divergence(1, str(refusal)))
        if trace.setup.is_large:  # A search has compared the whole no earlier than this.
            lockstep.light_steps = len(trace.steps) - LIGHT_STEPS
        steps: Iterable[Command] = trace.steps
        if loosely and lockstep.layer.iteration:
            steps = chain(steps, lockstep.layer.generator(lockstep.oracle).drain())
        return replay(lockstep, steps, skip_illegal=loosely)

    def configurations(self, selection: Selection) -> list[Configuration]:
        selection = self._deployed(selection)
        target, chosen = self.target, self._checked(selection.options)
        found: list[Configuration] = []
        reasons: dict[int, str] = {}
        for shape in self._shapes(selection):
            if reason := self._why_unsupported(*shape):
                reasons.setdefault(shape[2], reason)
                continue
            for options in self._searched_options(shape, chosen):
                configuration = Configuration(*shape, options, sizes=selection.sizes)
                drawn = tuple(
                    s for s in target.drawn_settings(configuration) if s.name not in chosen
                )
                configuration = replace(configuration, settings=drawn * selection.draws_settings)
                if reason := self._why_not(configuration, selection.features or ()):
                    reasons[shape[2]] = reason
                elif selection.features is None or selection.draws_features:
                    features, rare = (
                        target.features(configuration),
                        target.rare_features(configuration),
                    )
                    found.append(
                        replace(
                            configuration,
                            features=features,
                            rare_features=rare,
                            sure_features=selection.features or (),
                        )
                    )
                else:
                    found.append(
                        replace(configuration, features=selection.features, forces_features=True)
                    )
        for page_size in selection.page_sizes:
            if all(configuration.page_size != page_size for configuration in found):
                reason = reasons[page_size]
                raise CheckError(f"cannot check {target.name} at page size {page_size}: {reason}")
        if not found:
            raise CheckError(f"cannot check {target.name}: {next(iter(reasons.values()))}")
        breakers = [replace(c, breaks_contracts=True) for c in found if target.checks_contracts(c)]
        return found + breakers

    def lacking(self, selection: Selection) -> dict[Shape, str]:
        """The selected shapes that this target does not have, each with the reason."""
        shapes = (shape for shape in self._shapes(selection) if shape[1].allows(shape[2]))
        return {shape: reason for shape in shapes if (reason := self._why_unsupported(*shape))}

    def having(self, shapes: Iterable[Shape]) -> list[Shape]:
        return [shape for shape in shapes if not self._why_unsupported(*shape)]

    def adopt(self, setup: Setup, overrides: Options = ()) -> tuple[Setup, Options]:
        """A trace's setup as this target can run it, and the options that it had to drop."""
        shape = setup.layer, setup.geometry.variant, setup.geometry.page_size
        if reason := self._why_unsupported(*shape):
            raise CheckError(f"{self.target.name} cannot run this trace: {reason}")
        options = {name: values[0] for name, values in self.target.searched_options(*shape).items()}
        dropped, settings = [], dict[str, str]()
        for kept, given in ((options, setup.options), (settings, setup.settings)):
            for name, value in given:
                try:
                    kept[name] = self.target.check_option(name, value)
                except CheckError:
                    dropped.append((name, value))
        options |= self._checked(overrides)
        adopted = tuple(options.items())
        if reason := self._why_not(Configuration(*shape, adopted), setup.geometry.features):
            raise CheckError(f"{self.target.name} cannot run this trace: {reason}")
        return replace(setup, options=adopted, settings=tuple(settings.items())), tuple(dropped)

    def _deployed(self, selection: Selection) -> Selection:
        """The user's options override the flags."""
        if (deployment := selection.deployment) is None:
            return selection
        served, ignored = self.target.deployed(deployment.model, Flags(deployment.flags))
        [size], options = served.page_sizes, dict(served.options) | dict(selection.options)
        if not 0 < size <= MAX_PAGE_SIZE:
            raise CheckError(f"the page size must be 1 to {MAX_PAGE_SIZE:,}, not {size}")
        facts = [str(served.variant), f"page size {size}", *(served.features or ())]
        facts += [f"window {served.sizes.window}"] if served.sizes.window else []
        facts += [f"{name}={value}" for name, value in options.items()]
        self.about_deployment = {"deployment": ", ".join(facts), "flags_ignored": ignored}
        return served._replace(options=tuple(options.items()), draws_settings=False)

    def _shapes(self, selection: Selection) -> Iterator[Shape]:
        for layer in [selection.layer] if selection.layer else self.target.layers:
            sizes = sorted(set(selection.page_sizes)) or self.target.page_sizes_of(layer)
            yield from product(
                [layer], [selection.variant] if selection.variant else Variant, sizes
            )

    def _searched_options(self, shape: Shape, chosen: dict[str, str]) -> Iterator[Options]:
        fixed = {name: (value,) for name, value in chosen.items()}
        for first in _combinations(self.target.searched_options(*shape) | fixed):
            dependent = self.target.dependent_options(dict(first))
            left_open = {name: values for name, values in dependent.items() if name not in chosen}
            yield from (first + further for further in _combinations(left_open))

    def _why_not(self, configuration: Configuration, features: Iterable[Feature]) -> str | None:
        sizes = configuration.sizes
        if max(sizes.pages, sizes.swa_pages) * configuration.page_size > MAX_SLOTS:
            return f"a pool may have at most {MAX_SLOTS:,} slots"
        if reason := self.target.why_options_unsupported(configuration):
            return reason
        lacking = sorted(set(features).difference(self.target.features(configuration)))
        return f"kvcheck drives no {lacking[0]} feature in {configuration}" if lacking else None

    def _checked(self, options: Options) -> dict[str, str]:
        return {name: self.target.check_option(name, value) for name, value in options}

    def _why_unsupported(self, layer: str, variant: Variant, page_size: int) -> str | None:
        if layer not in self.target.layers:
            return f"kvcheck does not drive its {layer} layer"
        if not variant.allows(page_size):
            return "the pure-swa variant has page size 1"
        return self.target.why_unsupported(layer, variant, page_size)


def _combinations(values: Mapping[str, Iterable[str]]) -> Iterator[Options]:
    return (tuple(zip(values, chosen, strict=True)) for chosen in product(*values.values()))
