"""The command line's arguments, and the checks on them that need no target."""

import math
import secrets
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kvcheck.budget import Budget
from kvcheck.configuration import Options, Selection, Sizes
from kvcheck.errors import CheckError
from kvcheck.trace import MAX_SLOTS
from kvoracle import Feature, Variant

DEFAULT_SECONDS = 30.0
MAX_PAGE_SIZE = 4096
MAX_WINDOW = 1 << 16


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


class LayerName(StrEnum):
    ALLOCATOR = "allocator"
    CACHE = "cache"


TargetArgument = Annotated[
    str,
    typer.Argument(
        metavar="[TARGET]",
        help="builtin, sglang, sglang==VERSION, the path of an SGLang wheel or checkout, "
        "or package.module:factory.",
    ),
]
DeviceOption = Annotated[
    Device, typer.Option(case_sensitive=False, help="cpu emulates a GPU and predicts its syncs.")
]
TargetOptions = Annotated[
    list[str] | None,
    typer.Option("-o", "--option", metavar="NAME=VALUE", help="An option of the target."),
]
JsonOption = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Also write the report as JSON.")
]
WasteOption = Annotated[
    bool, typer.Option("--fail-on-waste", help="Exit 1 for waste too, as builtin always does.")
]
HangOption = Annotated[
    float, typer.Option(min=0.1, metavar="S", help="A call that takes longer is a hang.")
]
LayerOption = Annotated[LayerName | None, typer.Option(case_sensitive=False)]
VariantOption = Annotated[Variant | None, typer.Option(case_sensitive=False)]
PageSizes = Annotated[list[int] | None, typer.Option(metavar="N", help="Repeatable.")]
FeatureOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help=f"{', '.join(Feature)} or none. Unless given, each sequence draws its own.",
    ),
]
SecondsOption = Annotated[
    float | None,
    typer.Option(metavar="S", help="Search this long: 30 unless given, and for explore no limit."),
]
StepsOption = Annotated[
    int | None, typer.Option(metavar="N", help="Or this many steps: a seed then repeats.")
]
SeedOption = Annotated[int | None, typer.Option(metavar="N", help="Random unless given.")]
OutOption = Annotated[Path, typer.Option(metavar="DIR", help="For traces.")]
PagesOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Of the full pool, or of the only one.")
]
SwaPagesOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Of a hybrid's SWA pool.")
]
WindowOption = Annotated[
    int | None, typer.Option(min=1, max=MAX_WINDOW, metavar="N", help="In tokens, for a cache.")
]
DepthOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The steps in a sequence.")
]


@dataclass
class SearchArguments:
    target: str
    layer: LayerName | None
    variant: Variant | None
    page_size: list[int] | None
    feature: list[str] | None
    seconds: float | None
    steps: int | None
    seed: int | None
    device: Device
    option: list[str] | None
    out: Path
    json_path: Path | None
    fail_on_waste: bool
    hang_seconds: float
    pages: int | None = None
    swa_pages: int | None = None
    window: int | None = None
    depth: int | None = None

    def budget(self, *, unbounded: bool) -> Budget:
        seconds, steps = self.seconds, self.steps
        if seconds is not None and steps is not None:
            raise CheckError("give --seconds or --steps, not both")
        for name, value in (("--seconds", seconds), ("--steps", steps)):
            if value is not None and not value > 0:
                raise CheckError(f"{name} must be above 0, not {value:g}")
        default_seconds = math.inf if steps or unbounded else DEFAULT_SECONDS
        return Budget(seconds or default_seconds, steps or math.inf)

    def selection(self) -> Selection:
        page_sizes = tuple(self.page_size or ())
        sizes = Sizes(self.pages or 0, self.swa_pages or 0, self.window or 0)
        for size in page_sizes:
            if not 1 <= size <= MAX_PAGE_SIZE:
                raise CheckError(f"--page-size must be from 1 to {MAX_PAGE_SIZE}, not {size}")
        largest = max(page_sizes, default=16)
        if (pages := max(sizes.pages, sizes.swa_pages)) * largest > MAX_SLOTS:
            raise CheckError(
                f"a pool may have at most {MAX_SLOTS:,} slots, not {pages:,} pages of {largest}"
            )
        if sizes.swa_pages and self.variant not in (None, Variant.HYBRID):
            raise CheckError(
                f"--swa-pages is for a hybrid: the {self.variant} variant has one pool"
            )
        if sizes.window and (self.layer is LayerName.ALLOCATOR or self.variant is Variant.SINGLE):
            raise CheckError("--window is for the cache layer of the hybrid and pure-swa variants")
        layer = self.layer and self.layer.value
        return Selection(
            layer, self.variant, page_sizes, parse_options(self.option), sizes, self._features()
        )

    def _features(self) -> tuple[Feature, ...] | None:
        if not self.feature:
            return None
        names = {name.strip().lower() for given in self.feature for name in given.split(",")}
        if names != {"none"} and (unknown := sorted(names.difference(Feature))):
            raise CheckError(
                f"--feature takes {', '.join(Feature)}, or none alone; not {unknown[0]!r}"
            )
        return tuple(feature for feature in Feature if feature in names)


def choose_seed(seed: int | None) -> int:
    if seed is not None and seed < 0:
        raise CheckError(f"--seed must be 0 or more, not {seed}")
    return secrets.randbelow(10**6) if seed is None else seed


def parse_options(texts: list[str] | None) -> Options:
    options: dict[str, str] = {}
    for text in texts or ():
        name, _, value = map(str.strip, text.partition("="))
        if not name or not value:
            raise CheckError(f"-o takes NAME=VALUE, not {text!r}")
        if options.setdefault(name, value) != value:
            raise CheckError(f"option {name} is given twice")
    return tuple(options.items())
