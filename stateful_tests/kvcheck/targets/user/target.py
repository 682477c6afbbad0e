"""`package.module:name`: a user's `Engine`, or a factory of allocators with SGLang's names."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kvcheck.errors import CheckError, one_line
from kvcheck.layers import adaptable_layers
from kvcheck.layers.allocator.engine import AllocatorEngine
from kvcheck.lockstep.conformance import AdapterFault
from kvcheck.lockstep.monitor import Monitor
from kvcheck.model.configuration import Setup
from kvcheck.model.files import project_folder
from kvcheck.protocol import Engine
from kvcheck.targets.adapted import Adapted
from kvcheck.targets.sglang.allocators import free_pages as sglang_free_pages
from kvcheck.targets.target import Target
from kvoracle import Geometry, Variant
from kvoracle.pool import SHORT_FREE_LIST

_ARGUMENTS = ("variant", "size", "size_swa", "page_size", "device")


def resolve(name: str) -> Any:
    sys.path[:0] = str(Path.cwd()), str(project_folder())
    try:
        named = pkgutil.resolve_name(name)
        return named() if isinstance(named, type) and issubclass(named, Engine) else named
    except Exception as error:
        raise CheckError(f"cannot load {name}: {one_line(error)}") from error


def load(name: str, device: str) -> Target:
    named, layers = resolve(name), adaptable_layers()
    protocols = tuple(layer.protocol for layer in layers if layer.protocol)
    if isinstance(named, Engine):
        return Adapted(name, device, named)
    if isinstance(named, type) and issubclass(named, protocols):
        raise CheckError(f"{name} is one layer: name the subclass of Engine that builds it")
    if any(callable(getattr(named, layer.name, None)) for layer in layers):
        raise CheckError(f"{name} must be a subclass of kvcheck.protocol.Engine")
    if not callable(named):
        raise CheckError(f"{name} is neither a function nor a subclass of kvcheck.protocol.Engine")
    return Factory(name, device, named)


class Factory(Target):
    layers = ("allocator",)

    def __init__(self, name: str, device: str, factory: Callable[..., Any]) -> None:
        super().__init__(name, device)
        self._factory = factory
        self._signature = inspect.signature(factory)
        self._require(f"{name} must take the arguments {', '.join(_ARGUMENTS)}")

    def check_option(self, name: str, value: str) -> str:
        if name in _ARGUMENTS:
            raise CheckError(f"{name} is not an option: kvcheck chooses it")
        self._require(f"{self.name} has no option {name!r}", name)
        return value

    def why_unsupported(self, layer: str, variant: Variant, page_size: int) -> str | None:
        geometry = Geometry(variant, page_size, 1, int(variant is Variant.HYBRID))
        built = Monitor(self.device).build(self.name, self._call, Setup(layer, geometry))
        return "its factory returns None" if built is None else None

    def build(self, setup: Setup) -> AllocatorEngine:
        allocator = self._call(setup)
        if allocator is None:
            raise CheckError(f"{self.name} returned None for pools of another size alone")
        return AllocatorEngine(allocator, _free_pages)

    def details(self) -> dict[str, Any]:
        return {"not_checked": "the other layers, as a factory builds only an allocator"}

    def _call(self, setup: Setup) -> Any:
        geometry = setup.geometry
        size, size_swa = setup.slot_counts
        return self._factory(
            variant=geometry.variant.value,
            size=size,
            size_swa=size_swa,
            page_size=geometry.page_size,
            device="cuda",
            **dict(setup.options),
        )

    def _require(self, complaint: str, *options: str) -> None:
        try:
            self._signature.bind(**dict.fromkeys((*_ARGUMENTS, *options)))
        except TypeError as error:
            raise CheckError(f"{complaint} ({error})") from error


def _free_pages(pool: Any) -> Any:
    if hasattr(pool, "list_free_pages"):
        pages = np.fromiter(map(int, pool.list_free_pages()), np.int64)
        return pages if len(pages) > SHORT_FREE_LIST else pages.tolist()
    if hasattr(pool, "free_pages"):
        return sglang_free_pages(pool)
    raise AdapterFault(pool, " has neither list_free_pages() nor free_pages")
