"""What must be known of an engine to fetch it and to import it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType


@dataclass(frozen=True, eq=False)
class Project:
    name: str  # On the index, of its package, and of its folder in the cache.
    title: str
    marker_folder: str  # A folder inside the package that every release has.
    example: str  # A version, for messages.

    # The packages that it really imports, beside the standard library. The others are stubbed.
    essential: frozenset[str] = frozenset({"numpy", "torch"})
    # Packages for which one of the standard library will do, such as `re` for `regex`.
    substitutes: Mapping[str, str] = field(default_factory=dict)
    python_only: bool = False  # Its wheels are large, and only their Python and metadata are kept.
    # Its own modules that run only once something in them is really used, with all below them.
    deferred: tuple[str, ...] = ()
    never_deferred: tuple[str, ...] = ()
    defers_its_root: bool = False  # The package's own `__init__` alone.
    # Its own packages whose `__init__` never runs. Their submodules are the real ones.
    skip_init: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)  # While it is being imported.
    after_import: Mapping[str, Callable[[ModuleType], None]] = field(default_factory=dict)

    def deferred_part(self, module: str) -> str | None:
        return next((part for part in self.deferred if f"{module}.".startswith(f"{part}.")), None)

    def defers(self, module: str) -> bool:
        if module == self.name:
            return self.defers_its_root
        return bool(self.deferred_part(module)) and module not in self.never_deferred
