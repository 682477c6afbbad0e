"""What must be true of a hybrid KV cache: the specification that every target is judged by.

The oracle judges and does not imitate. Which free page is handed out is the target's choice; the
oracle checks that the choice was legal, and adopts it.
"""

from typing import TYPE_CHECKING, Any

from kvoracle.geometry import Feature, Geometry, Variant
from kvoracle.properties import Illegal, Violation

if TYPE_CHECKING:
    from kvoracle.allocator import AllocatorOracle, AllocatorSnapshot

__all__ = [
    "AllocatorOracle",
    "AllocatorSnapshot",
    "Feature",
    "Geometry",
    "Illegal",
    "Variant",
    "Violation",
]


def __getattr__(name: str) -> Any:
    # On demand, so that naming a variant or a command does not cost the import of numpy.
    if name not in __all__:
        raise AttributeError(f"module 'kvoracle' has no attribute {name!r}")
    from kvoracle import allocator

    return getattr(allocator, name)
