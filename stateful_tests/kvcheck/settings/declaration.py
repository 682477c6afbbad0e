"""The one declaration of the settings, for the flags and the keys of `[tool.kvcheck]` alike."""

import math
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvcheck.drivers.budget import Budget
from kvcheck.errors import CheckError
from kvcheck.layers import LAYER_NAMES, layer_named
from kvcheck.model.configuration import Options, Selection, Sizes
from kvcheck.model.deployment import Deployment, read_model, spelled
from kvcheck.model.trace import MAX_PAGE_SIZE, MAX_SLOTS, MAX_WINDOW
from kvcheck.targets import DEFAULT, FORMS
from kvoracle import Feature, Variant

DEFAULT_OUT = Path("kvcheck-out")
MAX_JOBS = 256

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]


class JobCount(int):
    def __new__(cls, given: object) -> "JobCount":
        if (text := str(given).lower()) == "auto":
            is_linux = hasattr(os, "sched_getaffinity")
            cores = len(os.sched_getaffinity(0)) if is_linux else os.cpu_count() or 1
            return super().__new__(cls, min(MAX_JOBS, cores))
        if not text.isdecimal() or not 1 <= int(text) <= MAX_JOBS:
            raise ValueError(f"Expected auto or a number from 1 to {MAX_JOBS}")
        return super().__new__(cls, text)


class FeatureList(tuple[Feature, ...]):
    is_open = False  # With `any`, each sequence draws the others too.

    def __new__(cls, given: object) -> "FeatureList":
        texts = given if isinstance(given, list | tuple) else [given]
        names = {name.strip().lower() for text in texts for name in str(text).split(",")}
        if names != {"none"} and not names.issubset([*Feature, "any"]):
            raise ValueError(f"Expected {', '.join(Feature)}, any, or none alone")
        named = super().__new__(cls, (feature for feature in Feature if feature in names))
        named.is_open = "any" in names
        return named


class TargetOptions(dict[str, str]):
    def __init__(self, given: object) -> None:
        """From a table, or from the flags' list of NAME=VALUE."""
        if isinstance(given, Mapping):
            given = [
                f"{n}={str(v).lower() if isinstance(v, bool) else v}" for n, v in given.items()
            ]
        if not isinstance(given, list):
            raise ValueError('Expected a table such as { core = "python" }')
        for text in given:
            name, _, value = map(str.strip, str(text).partition("="))
            if not name or not value:
                raise ValueError("Expected NAME=VALUE")
            if self.setdefault(name, value) != value:
                raise ValueError(f"{name} is given twice")


def _flag(metavar: str | None, help: str = "", *names: str, typed_as: Any = None) -> Any:
    """`typed_as` is what the command line hands over, where that is not the field's own type."""
    flag = {"metavar": metavar, "help": help, "names": names, "typed_as": typed_as}
    return field(default=None, metadata=flag)


@dataclass(frozen=True)
class Settings:
    """None is what was not given. `read_table` checks each value against its type."""

    target: Text | None = _flag("[TARGET]", f"{FORMS}. The default is {DEFAULT}.")
    layer: Literal[LAYER_NAMES] | None = _flag("|".join(LAYER_NAMES), typed_as=str)  # type: ignore[valid-type]
    variant: Variant | None = _flag("|".join(Variant), typed_as=str)
    page_size: list[Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)]] | None = _flag("N", "Repeatable.")
    feature: FeatureList | None = _flag(
        "NAME",
        f"{', '.join(Feature)} or none. Unless given, or with any, each sequence draws its own.",
        typed_as=list[str],
    )
    model: Path | None = _flag("CONFIG.JSON", "Check that model's deployment, and no other.")
    flags: str | None = _flag("TEXT", "With --model: the server's own flags, in quotes.")
    pages: Count | None = _flag("N", "Of the full pool, or of the only one.")
    swa_pages: Count | None = _flag("N", "Of a hybrid's SWA pool.")
    window: Annotated[int, Meta(ge=1, le=MAX_WINDOW)] | None = _flag("N", "In tokens, for a cache.")
    depth: Count | None = _flag("N", "The steps in a sequence.")
    seconds: Seconds | None = _flag("S", "Search this long, and not a fixed amount.")
    steps: Count | None = _flag("N", "Or this many steps: a seed then repeats.")
    seed: Annotated[int, Meta(ge=0)] | None = _flag("N", "Random unless given.")
    jobs: JobCount | None = _flag("N|auto", "Search in this many processes.", "-n", typed_as=str)
    device: Literal["cpu", "cuda"] | None = _flag(
        "cpu|cuda", "cpu, the default, emulates a GPU and predicts syncs.", typed_as=str
    )
    option: TargetOptions | None = _flag(
        "NAME=VALUE", "An option of the target.", "-o", typed_as=list[str]
    )
    baseline: Path | None = _flag("FILE", "Accepted findings: kvcheck-baseline.toml if it exists.")
    update_baseline: bool | None = _flag(None, "Accept all that this run finds.")
    base: Text | None = _flag(
        "TARGET|GIT-REF", "The code before the change. What it has is not new."
    )
    fail_on_unexecuted: bool | None = _flag(None, "Exit 2 unless every changed line has run.")
    corpus: Path | None = _flag("DIR", "Keeps sequences that ran changed lines, for later runs.")
    out: Path | None = _flag("DIR", f"For traces: {DEFAULT_OUT} unless given.")
    json: Path | None = _flag("FILE", "Also write the report as JSON.")
    junit: Path | None = _flag("FILE", "And as JUnit XML.")
    html: Path | None = _flag("FILE", "And as a page that steps through traces.")
    fail_on_waste: bool | None = _flag(None, "Exit 1 for waste, even with no base or baseline.")
    verbose: bool | None = _flag(None, "Print everything. For replay, the engine's calls.", "-v")
    hang_seconds: Seconds | None = _flag("S", "A call that takes longer is a hang: 20.")

    def __post_init__(self) -> None:
        if self.seconds and self.steps:
            raise CheckError("give seconds or steps, not both")

    def budget(self, default_work: float = 1) -> Budget:
        if self.seconds is None and self.steps is None:
            return Budget(work=default_work)
        return Budget(self.seconds or math.inf, self.steps or math.inf)

    def chosen_seed(self) -> int:
        return secrets.randbelow(10**6) if self.seed is None else self.seed

    def selection(self) -> Selection:
        page_sizes, options = tuple(self.page_size or ()), tuple((self.option or {}).items())
        sizes = Sizes(self.pages or 0, self.swa_pages or 0, self.window or 0)
        pages, largest = max(sizes.pages, sizes.swa_pages), max(page_sizes, default=16)
        if pages * largest > MAX_SLOTS:
            raise CheckError(
                f"a pool may have at most {MAX_SLOTS:,} slots, not {pages:,} pages of {largest}"
            )
        if sizes.swa_pages and self.variant not in (None, Variant.HYBRID):
            raise CheckError(f"--swa-pages is for a hybrid: {self.variant} has one pool")
        lacks_window = sizes.window and self.layer and not layer_named(self.layer).has_window
        if lacks_window or (sizes.window and self.variant is Variant.SINGLE):
            raise CheckError("--window is for a cache of the hybrid or the pure-swa variant")
        if self.model is not None:
            return self._deployment(self.model, options)
        if self.flags is not None:
            raise CheckError("--flags needs --model, the path of the model's config.json")
        features = None if self.feature is None else tuple(self.feature)
        selection = Selection(self.layer, self.variant, page_sizes, options, sizes, features)
        return selection._replace(draws_features=self.feature is None or self.feature.is_open)

    def _deployment(self, model: Path, options: Options) -> Selection:
        for name in ("variant", "page_size", "feature", "pages", "swa_pages", "window"):
            if getattr(self, name) is not None:
                raise CheckError(f"with --model, it and --flags decide {spelled(name)}")
        served = next(name for name in LAYER_NAMES if layer_named(name).iteration)
        if self.layer not in (None, served):
            raise CheckError(f"--model is checked at the {served} layer")
        deployment = Deployment(read_model(model), self.flags or "")
        return Selection(served, options=options, deployment=deployment)
