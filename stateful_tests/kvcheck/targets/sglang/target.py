"""What SGLang offers to the search."""

from collections.abc import Mapping
from typing import Any

from kvcheck.errors import CheckError
from kvcheck.layers.allocator.engine import AllocatorEngine
from kvcheck.layers.cache.engine import CacheEngine
from kvcheck.layers.scheduler.engine import SchedulerEngine
from kvcheck.model.configuration import Configuration, DrawnSetting, Selection, Setup
from kvcheck.model.deployment import Flags, Model
from kvcheck.model.statistics import Details
from kvcheck.targets.loading.release import load_release
from kvcheck.targets.sglang import PROJECT, kernels
from kvcheck.targets.sglang.allocators import KVPOOL, OWN, Allocators, fingerprint, free_pages
from kvcheck.targets.sglang.cache import catalog
from kvcheck.targets.sglang.cache.layer import CacheLayer
from kvcheck.targets.sglang.kernels import INTERPRETED, STAND_IN
from kvcheck.targets.sglang.scheduler import layer as scheduler_layer
from kvcheck.targets.sglang.scheduler import settings
from kvcheck.targets.sglang.scheduler.deployment import deployed
from kvcheck.targets.sglang.scheduler.layer import SchedulerLayer
from kvcheck.targets.sglang.tenancy import take_over
from kvcheck.targets.target import BOOLEAN, Target
from kvoracle import Feature, Variant

_PAGED_ONLY = frozenset({"alloc_extend", "alloc_decode", "alloc_extend_swa_tail"})
_INTERPRETER_COSTS = {"allocator": 20.0, "cache": 6.0, "scheduler": 6.0}
# The others are slow, and have faults that end many of the sequences that draw them.
_USUAL_FEATURES = Feature.OVERLAP, Feature.PRIORITY
_UNSERVED_COST = 4.0  # So that most steps go to the cache that servers use.
_UNCACHED_COST = 1.5  # Likewise, for a scheduler with the radix cache off.


class SGLang(Target):
    layers = ("allocator", "cache", "scheduler")
    adapted_layers = ("cache",)
    page_sizes = (1, 2, 4, 16)

    def __init__(self, name: str, device: str) -> None:
        super().__init__(name, device)
        self.engine_name = PROJECT.name
        self._release = load_release(PROJECT, name)
        self._allocators = Allocators(self._release, device)
        self.torch_pin, self.root = self._release.torch_pin, self._release.root
        # Real kernels first, since the first is the default for a trace with no `kernels` option.
        self._kernel_modes = self._allocators.kernel_modes[::-1]
        self._caches = CacheLayer(self._release, self._allocators, device)
        self._schedulers = SchedulerLayer(self._release)
        self.option_values = {
            "need_sort": BOOLEAN,
            "kernels": (STAND_IN, INTERPRETED) if device == "cpu" else self._kernel_modes,
            "cache": (catalog.UNIFIED, catalog.RADIX, catalog.CHUNK),
            "allocator": (OWN, KVPOOL),
            "core": catalog.cores(self._release),
            "write_policy": catalog.WRITE_POLICIES,
        }

    def page_sizes_of(self, layer: str) -> tuple[int, ...]:
        return scheduler_layer.PAGE_SIZES if layer == "scheduler" else self.page_sizes

    def why_unsupported(self, layer: str, variant: Variant, page_size: int) -> str | None:
        if layer == "cache" and (reason := catalog.why_too_old(self._release)):
            return reason
        if layer == "scheduler" and (reason := self._schedulers.why_unsupported(variant)):
            return reason
        if variant not in self._allocators.variants:
            return f"this release has no {variant} allocator"
        if page_size & (page_size - 1):
            return "its kernels need a page size that is a power of two"
        return None

    def why_options_unsupported(self, configuration: Configuration) -> str | None:
        options, variant = dict(configuration.options), configuration.variant
        if options["kernels"] not in self._kernel_modes:
            return f"its kernels cannot be {options['kernels']}, as {kernels.why_not_interpreted()}"
        if options.get("allocator") == KVPOOL:
            if configuration.layer == "allocator":
                return "allocator=kvpool is for the layers above; check kvpool alone as builtin"
            if options.get("need_sort") == "true":
                return "kvpool's drop-in does not sort its free pages"
            if reason := self._allocators.why_no_drop_in(variant):
                return reason
        if configuration.layer == "allocator":
            return None
        if configuration.layer == "scheduler" and options["cache"] == catalog.RADIX:
            return "its scheduler is driven with the unified cache, or with none"
        return self._caches.why_unsupported(variant, options)

    def searched_options(
        self, layer: str, variant: Variant, page_size: int
    ) -> dict[str, tuple[str, ...]]:
        if layer == "cache":  # Free-list order is the allocator layer's to search.
            return {"cache": catalog.caches(self._release, variant), "kernels": self._kernel_modes}
        if layer == "scheduler":  # The layers below run the kernels through the interpreter.
            return {"cache": (catalog.UNIFIED, catalog.CHUNK), "kernels": self._kernel_modes[-1:]}
        # At page size 1 the only kernel is the one that later releases have for segment frees.
        has_kernel = page_size > 1 or (
            variant is Variant.HYBRID
            and "get_and_clear" in " ".join(kernels.launcher().kernel_names())
        )
        modes = self._kernel_modes if has_kernel else self._kernel_modes[-1:]
        return {"need_sort": BOOLEAN, "kernels": modes}

    def dependent_options(self, options: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
        return {"core": self._caches.cores} if options.get("cache") == catalog.UNIFIED else {}

    def drawn_settings(self, configuration: Configuration) -> tuple[DrawnSetting, ...]:
        if configuration.layer != "scheduler":
            return ()
        return self._schedulers.drawn_settings(configuration.variant, configuration.page_size)

    def check_option(self, name: str, value: str) -> str:
        if name in settings.NAMES:
            return self._schedulers.check_setting(name, value)
        return super().check_option(name, value)

    def deployed(self, model: Model, flags: Flags) -> tuple[Selection, list[str]]:
        if reason := self._schedulers.why_too_old():
            raise CheckError(f"cannot check --model: {reason}")
        return deployed(self._schedulers.modules, model, flags)

    def features(self, configuration: Configuration) -> tuple[Feature, ...]:
        if configuration.layer == "scheduler":
            return self._schedulers.features(configuration, self.device)
        if configuration.layer != "cache":
            return ()
        options = dict(configuration.options)
        if self._caches.has_host_tier(options):
            return Feature.HOST, Feature.BIGRAM
        return () if options["cache"] == catalog.CHUNK else (Feature.BIGRAM,)

    def rare_features(self, configuration: Configuration) -> tuple[Feature, ...]:
        if configuration.layer != "scheduler":
            return ()
        return tuple(f for f in self.features(configuration) if f not in _USUAL_FEATURES)

    def step_cost(self, configuration: Configuration) -> float:
        options = dict(configuration.options)
        cost = _INTERPRETER_COSTS[configuration.layer] if options["kernels"] == INTERPRETED else 1.0
        if configuration.layer == "cache":
            served = options["cache"] == self._caches.served(configuration.variant)
            return cost if served else cost * _UNSERVED_COST
        if configuration.layer == "scheduler" and options["cache"] == catalog.CHUNK:
            return cost * _UNCACHED_COST
        return cost

    def build(self, setup: Setup) -> AllocatorEngine | CacheEngine | SchedulerEngine:
        if setup.layer == "scheduler":
            return self._schedulers.build(setup, self._caches.cores)
        if setup.layer == "cache":
            return self._caches.build(setup)
        take_over()
        geometry, options = setup.geometry, dict(setup.options)
        page_size = geometry.page_size
        allocator = self._allocators.build(
            geometry.variant,
            size=geometry.pages * page_size,
            size_swa=(geometry.swa_pages or geometry.pages) * page_size,
            page_size=page_size,
            need_sort=options["need_sort"] == "true",
            kernels=options["kernels"],
        )
        unsupported = _PAGED_ONLY if page_size == 1 else frozenset()
        return AllocatorEngine(allocator, free_pages, unsupported, fingerprint=fingerprint)

    def merging_ignores(self, layer: str) -> list[str]:
        return ["the order of free pages", *(["node boundaries", "recency"] * (layer == "cache"))]

    def details(self) -> dict[str, Any]:
        unchecked = self._caches.unchecked_parts()
        if reason := self._schedulers.why_too_old():
            unchecked.append(f"the scheduler layer, as {reason}")
        details = Details(self._caches.details())
        details.update(self._schedulers.details())
        if self._kernel_modes == (STAND_IN,):
            unchecked.append(f"the kernels, as {kernels.why_not_interpreted()}")
        return {
            "version": self._release.source.version,
            "kernels": sorted(kernels.launcher().really_run),
            "stand_ins": sorted(kernels.launcher().stood_in_for),
            "stubs": self._release.stubs(),
            **details,
            **({"not_checked": "; ".join(unchecked)} if unchecked else {}),
        }
