"""What is being checked: a configuration is searched, and each sequence has a setup."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvoracle import Feature, Geometry, Variant

if TYPE_CHECKING:
    from kvcheck.model.deployment import Deployment

Options = tuple[tuple[str, str], ...]

_LARGE_SLOTS = 1 << 14
_HUGE_SLOTS = 1 << 20


class Sizes(NamedTuple):
    """Those that the user has fixed. What is left at 0 is the driver's choice."""

    pages: int = 0
    swa_pages: int = 0
    window: int = 0
    chunk: int = 0  # A deployment's prefill budget, in tokens. Some pools are to exceed it.

    @property
    def is_large(self) -> bool:
        return self.pages > 64


class DrawnSetting(NamedTuple):
    """One of an engine's settings. A sequence either leaves it alone or takes one of the values."""

    name: str
    values: tuple[str, ...]
    out_of: int = 2
    sequences: int = 1  # That set it, out of so many.
    feature: Feature | None = None  # Without which it means nothing.


def literal(text: str) -> object:
    """A setting's value, from the text that a trace has for it."""
    for kind in (int, float) if text[-1:].isdecimal() else ():
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False, "none": None}.get(text, text)


class Selection(NamedTuple):
    """The part of a target to check. What is left out means all that it has."""

    layer: str | None = None
    variant: Variant | None = None
    page_sizes: tuple[int, ...] = ()
    options: Options = ()
    sizes: Sizes = Sizes()
    features: tuple[Feature, ...] | None = None  # In every sequence.
    deployment: "Deployment | None" = None  # The target turns it into all of the above.
    draws_settings: bool = True
    draws_features: bool = False  # Beside `features`. With none of those it always does.


@dataclass(frozen=True)
class Configuration:
    """One kind of engine. The sizes of its pools are drawn anew for each sequence."""

    layer: str
    variant: Variant
    page_size: int
    options: Options = ()
    breaks_contracts: bool = False  # Each sequence ends with one illegal call.
    sizes: Sizes = Sizes()  # noqa: RUF009
    features: tuple[Feature, ...] = ()  # Each sequence draws from these, unless they are forced.
    forces_features: bool = False
    rare_features: tuple[Feature, ...] = ()  # Those of `features` that few sequences get.
    sure_features: tuple[Feature, ...] = ()  # Those of `features` that are not left to chance.
    settings: tuple[DrawnSetting, ...] = ()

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
    settings: Options = ()  # Options that were drawn for this sequence, and so may be shrunk.

    @property
    def all_options(self) -> dict[str, str]:
        return dict(self.options) | {n: v for n, v in self.settings if n not in dict(self.options)}

    @property
    def switches(self) -> frozenset[str]:
        """The features and settings that are on, whatever their values."""
        return frozenset((*self.geometry.features, *dict(self.settings)))

    @property
    def slot_counts(self) -> tuple[int, int]:
        """`size` and `size_swa`, in slots. The all-SWA variant's one pool is both."""
        geometry = self.geometry
        swa_pages = geometry.pages if geometry.variant is Variant.PURE_SWA else geometry.swa_pages
        return geometry.pages * geometry.page_size, swa_pages * geometry.page_size

    @property
    def timeout_factor(self) -> int:
        """Multiplies the hang timeout, since every step reads the whole of both pools."""
        geometry = self.geometry
        return max(1, max(geometry.pages, geometry.swa_pages) * geometry.page_size // _HUGE_SLOTS)

    @property
    def is_large(self) -> bool:
        """Whether it takes far longer to compare the pools than to carry out a command."""
        return max(self.slot_counts) >= _LARGE_SLOTS

    @property
    def is_huge(self) -> bool:
        return self.timeout_factor > 1
