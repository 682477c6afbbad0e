"""What must be true of a hybrid KV cache: the specification that every target is judged by.

The oracle judges and does not imitate. Which free page is handed out is the target's choice; the
oracle checks that the choice was legal, and adopts it.
"""

from kvoracle.allocator import AllocatorOracle, AllocatorSnapshot
from kvoracle.geometry import Feature, Geometry, Variant
from kvoracle.properties import Illegal, Violation

__all__ = [
    "AllocatorOracle",
    "AllocatorSnapshot",
    "Feature",
    "Geometry",
    "Illegal",
    "Variant",
    "Violation",
]
