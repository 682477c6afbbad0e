"""The scheduler layer of one release: what can be chosen, and what was really run."""

import os
import re
import textwrap
from functools import cached_property
from typing import Any

from kvcheck.errors import CheckError, StartUpRefused
from kvcheck.model.configuration import Configuration, DrawnSetting, Setup
from kvcheck.sync.observer import suspended
from kvcheck.targets.loading.release import Release
from kvcheck.targets.sglang import kernels
from kvcheck.targets.sglang.allocators import KVPOOL
from kvcheck.targets.sglang.blame import blamed
from kvcheck.targets.sglang.cache import catalog
from kvcheck.targets.sglang.cache.server_setup import core_of
from kvcheck.targets.sglang.scheduler import settings
from kvcheck.targets.sglang.scheduler.engine import SGLangScheduler
from kvcheck.targets.sglang.scheduler.modules import Modules
from kvcheck.targets.sglang.tenancy import take_over
from kvoracle import Feature, Variant

PAGE_SIZES = (1, 2, 4, 16, 64)
FAKED = (
    "the model runner",
    "the sockets and the tokenizer",
    "the clock",
    "the sizing of the pools",
)
# Any one will do, so that no one file, renamed, switches the layer off.
_NEWER_MODULES = ("srt.arg_groups.fields", "srt.mem_cache.prefill_budget")


class SchedulerLayer:
    def __init__(self, release: Release) -> None:
        self._release = release
        self._cores: set[str] = set()
        self._refusals: set[str] = set()
        self._has_built = False

    @cached_property
    def modules(self) -> Modules:
        """Loaded on first use."""
        os.environ.setdefault("SGLANG_RUST_BUILD_MODE", "never")  # Or a checkout may start cargo.
        with suspended():
            return blamed(Modules)(self._release)

    def why_too_old(self) -> str | None:
        if any(map(self._release.has_module, _NEWER_MODULES)):
            return None
        return "kvcheck drives SGLang's scheduler only from 0.5.20 on"

    def why_unsupported(self, variant: Variant) -> str | None:
        if variant is Variant.PURE_SWA:
            return "kvcheck drives SGLang's scheduler with full and hybrid models"
        return self.why_too_old()

    def features(self, configuration: Configuration, device: str) -> tuple[Feature, ...]:
        features = [Feature.OVERLAP, Feature.PRIORITY, Feature.STREAMING, Feature.SPECULATION]
        features += [Feature.MAMBA] if configuration.variant is Variant.SINGLE else []
        if device == "cpu":  # These need streams on which work runs late.
            options = dict(configuration.options)
            features += [Feature.HOST] if options["cache"] == catalog.UNIFIED else []
            # The drop-in refuses to serve a decode server.
            features += [Feature.TRANSFER] if options.get("allocator") != KVPOOL else []
        return tuple(features)

    def drawn_settings(self, variant: Variant, page_size: int) -> tuple[DrawnSetting, ...]:
        drawn = settings.drawn(page_size, has_window=variant is not Variant.SINGLE)
        return tuple(
            setting._replace(values=setting.values or self._choices(setting.name))
            for setting in drawn
            if self._has(setting.name)
        )

    def check_setting(self, name: str, text: str) -> str:
        """The value as a trace spells it."""
        if self.why_too_old() or not self._has(name):
            raise CheckError(f"{self._release.title} has no setting {name}")
        text = {"yes": "true", "no": "false"}.get(text.lower(), text.lower())
        try:
            if name in settings.VARIABLES:
                settings.variable(self.modules.envs, name).parse(text)
            elif name == settings.STORAGE:
                if text not in ("true", "false"):
                    raise ValueError("it is true or false")
            elif name in settings.OF_THE_MODEL:
                if not text.isdecimal() or int(text) < 2:
                    raise ValueError("it is a whole number above 1")
            else:
                settings.parse(self.modules.flags[name], text)
        except ValueError as error:
            raise CheckError(f"option {name} cannot be {text!r}: {error}") from error
        return text

    def build(self, setup: Setup, cores: tuple[str, ...]) -> SGLangScheduler:
        """`cores` are those that can run here. SGLang might try another, and fail."""
        only_core = {"core": cores[0]} if len(cores) == 1 else {}
        options, undo = only_core | setup.all_options, take_over()
        kernels.launcher().mode = options["kernels"]
        try:
            engine = SGLangScheduler(self.modules, setup.geometry, options, undo)
        except StartUpRefused as refusal:
            reason = re.sub("[0-9]+", "N", str(refusal).partition(": ")[2] or str(refusal))
            self._refusals.add(textwrap.shorten(reason, 90, placeholder="..."))
            raise
        self._has_built = True
        self._cores.update(filter(None, [core_of(engine.scheduler.tree_cache)]))
        return engine

    def details(self) -> dict[str, Any]:
        details = {"core": self._cores, "faked": FAKED, "refused_at_start_up": self._refusals}
        return {name: sorted(items) for name, items in details.items()} if self._has_built else {}

    def _has(self, name: str) -> bool:
        if name in settings.VARIABLES:
            return settings.variable(self.modules.envs, name) is not None
        return name in self.modules.flags or name in (*settings.OF_THE_MODEL, settings.STORAGE)

    def _choices(self, name: str) -> tuple[str, ...]:
        """Without the default, which a sequence gets that leaves the setting alone."""
        flag = self.modules.flags[name]
        return tuple(each for each in flag.choices or () if each != flag.default)
