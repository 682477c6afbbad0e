"""kvpool as a target."""

from typing import Any

import kvpool
from kvcheck.allocator.adapter import AllocatorEngine
from kvcheck.allocator.probe import ContractProbe
from kvcheck.configuration import Configuration, Setup
from kvcheck.targets.base import BOOLEAN, Target
from kvoracle import Variant

_LEVELS = ("off", "warn", "strict")


class Builtin(Target):
    option_values = {"contracts": _LEVELS, "debug": BOOLEAN}  # noqa: RUF012
    waste_fails = True

    def why_unsupported(self, layer: str, variant: Variant, page_size: int) -> str | None:
        return None

    def searched_options(
        self, layer: str, variant: Variant, page_size: int
    ) -> dict[str, tuple[str, ...]]:
        return {"contracts": _LEVELS}

    def checks_contracts(self, configuration: Configuration) -> bool:
        return dict(configuration.options)["contracts"] != "off"

    def step_cost(self, configuration: Configuration) -> float:
        return 3.0 if self.checks_contracts(configuration) else 1.0

    def build(self, setup: Setup) -> AllocatorEngine:
        geometry, options = setup.geometry, dict(setup.options)
        page_size, level, debug = geometry.page_size, options["contracts"], options.get("debug")
        size, size_swa = geometry.pages * page_size, geometry.swa_pages * page_size
        common: dict[str, Any] = {"device": "cuda", "check_level": level, "debug": debug == "true"}
        allocator: kvpool.HybridAllocator | kvpool.PoolAllocator | kvpool.PureSWAAllocator
        if geometry.variant is Variant.HYBRID:
            allocator = kvpool.HybridAllocator(size, size_swa, page_size, **common)
        elif geometry.variant is Variant.SINGLE:
            allocator = kvpool.PoolAllocator(size, page_size, **common)
        else:
            allocator = kvpool.PureSWAAllocator(size, **common)
        probe = None if level == "off" else ContractProbe(allocator.contracts, self.device == "cpu")
        return AllocatorEngine(
            allocator,
            kvpool.PoolAllocator.list_free_pages,
            contracts=probe,
            may_sync=common["debug"],
        )
