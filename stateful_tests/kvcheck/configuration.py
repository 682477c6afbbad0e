"""What is being checked: a configuration is searched, and each sequence has a setup."""

from dataclasses import dataclass

from kvoracle import Geometry, Variant

Options = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Configuration:
    """One kind of engine. The sizes of its pools are drawn anew for each sequence."""

    layer: str
    variant: Variant
    page_size: int
    options: Options = ()
    breaks_contracts: bool = False  # Each sequence ends with one illegal call.

    def __str__(self) -> str:
        words = [self.layer, self.variant, f"P={self.page_size}"]
        words += [f"{name}={value}" for name, value in self.options]
        return " ".join([*words, "breaker"] if self.breaks_contracts else words)


@dataclass(frozen=True)
class Setup:
    """All that a target needs to build one engine."""

    layer: str
    geometry: Geometry
    options: Options = ()
