"""Imports vLLM's engine core with no device, no plugins and no process groups."""

import dataclasses
import logging
import sys
from functools import cache
from typing import Any

from kvcheck.targets.loading.blame import Blame
from kvcheck.targets.loading.release import Release
from kvcheck.targets.vllm import PROJECT

blamed = Blame(PROJECT)

# What `EngineCore.__init__` does to its process. Here a process builds thousands of engines.
_PROCESS_SET_UP = (
    "freeze_gc_heap",
    "maybe_attach_gc_debug_callback",
    "enable_envs_cache",
    "engine_receiver_cache_from_config",
)


def nothing(*args: object, **kwargs: object) -> None:
    pass


@cache
def field_names(kind: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(kind))


def construct(kind: type, **values: Any) -> Any:
    """With those of the values for which this release's dataclass has a field."""
    return kind(**{name: value for name, value in values.items() if name in field_names(kind)})


class Modules:
    def __init__(self, release: Release) -> None:
        self.load = load = release.module
        logging.getLogger("vllm").setLevel(logging.CRITICAL + 1)
        load("version")
        vars(sys.modules["vllm"])["__version__"] = release.source.version
        # Before any module asks, since each keeps the answer.
        load("platforms")._current_platform = self._platform()
        self.config, self.core = load("config"), load("v1.engine.core")
        self.specs, self.outputs = load("v1.kv_cache_interface"), load("v1.outputs")
        self.managers = load("v1.core.single_type_kv_cache_manager")
        self.request, self.sampling = load("v1.request"), load("sampling_params")
        self.scheduler_folder = f"{release.source.package}/v1/core/sched/"
        load("v1.core.sched.async_scheduler")
        release.require(self.core, "EngineCore")
        vars(self.core).update(dict.fromkeys(_PROCESS_SET_UP, nothing))
        load("plugins").load_general_plugins = nothing
        registry = load("multimodal").MULTIMODAL_REGISTRY
        registry.supports_multimodal_inputs = registry.engine_receiver_cache_from_config = nothing
        self._mamba_rules = load("model_executor.models.config").MambaModelConfig

    def _platform(self) -> Any:
        def check_and_update_config(platform: Any, config: Any) -> None:
            """vLLM finds these rules by the model's architecture, which our model has none of."""
            if config.model_config.has_inner_state:
                self._mamba_rules.verify_and_update_config(config)

        members = {
            "device_type": "cpu",
            "support_hybrid_kv_cache": lambda platform: True,
            "is_pin_memory_available": lambda platform: False,
            "check_and_update_config": check_and_update_config,
        }
        return type("Platform", (self.load("platforms.interface").UnspecifiedPlatform,), members)()
