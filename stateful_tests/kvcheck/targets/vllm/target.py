"""One release or checkout of vLLM: what can be chosen, and what was really run."""

import re
import textwrap
from typing import Any

from kvcheck.errors import CheckError, StartUpRefused, suggestion
from kvcheck.model.configuration import Configuration, DrawnSetting, Selection, Setup
from kvcheck.model.deployment import Flags, Model
from kvcheck.targets.loading.release import load_release
from kvcheck.targets.target import Target
from kvcheck.targets.vllm import PROJECT, settings
from kvcheck.targets.vllm.deployment import deployed
from kvcheck.targets.vllm.engine import VLLMScheduler
from kvcheck.targets.vllm.modules import Modules, blamed
from kvoracle import Feature, Variant

_FAKED = ("the front end and its sockets", "the KV connector", "the model runner")
_FEATURES = Feature.OVERLAP, Feature.PRIORITY, Feature.MAMBA, Feature.SPECULATION, Feature.TRANSFER


class VLLM(Target):
    layers = ("scheduler",)
    page_sizes = (2, 4, 16)
    default_work = 8  # Its steps are quick, and its features have many combinations.

    def __init__(self, name: str, device: str) -> None:
        super().__init__(name, device)
        self.engine_name = PROJECT.name
        self._release = load_release(PROJECT, name)
        self.root = self._release.root
        self._modules = blamed(Modules)(self._release)
        self._refusals: set[str] = set()

    def drawn_settings(self, configuration: Configuration) -> tuple[DrawnSetting, ...]:
        drawn = settings.drawn(configuration.page_size, configuration.variant is Variant.HYBRID)
        return tuple(each for each in drawn if settings.is_in(self._modules, each.name))

    def check_option(self, name: str, value: str) -> str:
        known = [each for each in settings.NAMES if settings.is_in(self._modules, each)]
        if name not in known:
            hint = suggestion(name, known) or f" (it has: {', '.join(known)})"
            raise CheckError(f"{self._release.title} has no option {name!r}{hint}")
        return settings.spelling(name, value)

    def deployed(self, model: Model, flags: Flags) -> tuple[Selection, list[str]]:
        return deployed(self._modules, model, flags)

    def features(self, configuration: Configuration) -> tuple[Feature, ...]:
        return _FEATURES

    def needs_host(self, setup: Setup) -> bool:
        """The scheduler has a process of its own, with no device to wait for."""
        return True

    def build(self, setup: Setup) -> VLLMScheduler:
        try:
            return VLLMScheduler(self._modules, setup.geometry, setup.all_options)
        except StartUpRefused as refusal:
            reason = re.sub(r"[0-9][0-9.e-]*", "N", str(refusal).partition(": ")[2] or str(refusal))
            self._refusals.add(textwrap.shorten(reason, 90, placeholder="..."))
            raise

    build_on_host = build

    def details(self) -> dict[str, Any]:
        return {
            "version": self._release.source.version,
            "stubs": self._release.stubs(),
            "faked": list(_FAKED),
            "refused_at_start_up": sorted(self._refusals),
        }
