"""Imports SGLang's scheduler, and replaces what would need weights, a network or a second rank."""

import argparse
import atexit
import gc
import logging
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from kvcheck.errors import CheckError
from kvcheck.targets.loading.placeholders import Placeholder
from kvcheck.targets.loading.release import Release
from kvcheck.targets.sglang.cache.api import VOCABULARY_SIZE
from kvoracle import Geometry

END_OF_SEQUENCE = 99  # In no prompt that is generated, and in no answer.
_DEVICE_MEMORY_MB = 80 << 10

# They define or import a function that is replaced. Loaded later, they would keep the real one.
_LOADED_EARLY = (
    "hf_transformers",
    "hf_transformers.common",
    "hf_transformers.config",
    "utils.hf_transformers.config",
    "utils.hf_transformers_utils",
    "arg_groups.memory_hook",
    "arg_groups.muse_spark_hook",
    "arg_groups.speculative_hook",
    "configs.nemotron_shortcut",
)


def nothing(*args: object, **kwargs: object) -> None:
    """In place of a function whose work needs a model, a network or another process."""


class HuggingFaceConfig(SimpleNamespace):
    """Llama is SGLang's plainest model, and GPT-OSS its plainest hybrid."""

    @classmethod
    def of(cls, geometry: Geometry) -> "HuggingFaceConfig":
        config = cls(architectures=["LlamaForCausalLM"], model_type="llama", dtype="bfloat16")
        vars(config).update(
            vocab_size=VOCABULARY_SIZE,
            eos_token_id=END_OF_SEQUENCE,
            max_position_embeddings=geometry.row_length,
            torch_dtype=torch.bfloat16,
            hidden_size=8,
            head_dim=8,
            num_attention_heads=1,
            num_key_value_heads=1,
            num_hidden_layers=2,
        )
        if geometry.window:
            config.architectures, config.model_type = ["GptOssForCausalLM"], "gpt_oss"
            config.layer_types = ["sliding_attention", "full_attention"]
            config.sliding_window = geometry.window + 1  # Here the query's own key counts.
        return config

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def get_text_config(self, *args: object, **kwargs: object) -> "HuggingFaceConfig":
        return self


class Modules:
    """Make this once, outside the sync watch. It takes seconds."""

    def __init__(self, release: Release) -> None:
        self.release = release
        self.model: HuggingFaceConfig  # The one that start-up is to find.
        # The scheduler's import would load the Hub's client.
        for name in filter(self.has, ("utils.log_utils", "utils.common")):
            vars(self.load(name))["configure_hf_hub_logger"] = nothing
        self.scheduler = self.load("managers.scheduler")
        self.messages = self.load("managers.io_struct")
        self.context = self.load("runtime_context")
        self.envs = self.load("environ").envs
        self.pools = self.load("mem_cache.kv_cache_configurator")
        self.server_args = self.load("server_args").ServerArgs
        self._replace_what_needs_a_model()
        self._replace_what_needs_a_machine()
        # Retraction and refusal are routine here, and each is a warning to SGLang.
        logging.getLogger("sglang").setLevel(logging.CRITICAL)
        if (
            not logging.root.handlers
        ):  # Or its calls of `logging.warning` would add one that prints.
            logging.root.addHandler(logging.NullHandler())

        parser = argparse.ArgumentParser()
        self.server_args.add_cli_args(parser)
        self.flags = {action.dest: action for action in parser._actions}
        gc.freeze()  # Each scheduler leaves cycles behind, and collecting them would walk all this.
        atexit.register(gc.unfreeze)  # Or Triton's bindings report leaks on the way out.

    def model_of(self, geometry: Geometry, mamba_chunk_size: int) -> HuggingFaceConfig:
        """Qwen3-Next is SGLang's plainest recurrent model."""
        model = HuggingFaceConfig.of(geometry)
        if not geometry.mamba:
            return model
        # It asks torch, and not SGLang's platform, whether there is an accelerator.
        self.load("arg_groups.mamba_hook").get_platform = lambda: SimpleNamespace(is_cuda=True)
        self.load("mem_cache.memory_pool").MambaPool._warmup_fused_copy_slot_kernel = nothing
        utilities = self.load("configs.mamba_utils")
        sizes = dict.fromkeys(("tp_world_size", "n_groups", "num_heads", "state_size"), 1)
        sizes |= dict.fromkeys(("intermediate_size", "head_dim", "conv_kernel"), 2)
        shape = utilities.Mamba2StateShape.create(**sizes)
        kind: type[HuggingFaceConfig] = self.load("configs.hybrid_arch").Qwen3NextConfig
        model = kind(**vars(model))
        model.architectures, model.model_type = ["Qwen3NextForCausalLM"], "qwen3_next"
        model.linear_layer_ids, model.full_attention_layer_ids = [0], [1]
        model.mamba2_cache_params = utilities.Mamba2CacheParams(layers=[0], shape=shape)
        model.mamba_chunk_size = mamba_chunk_size
        return model

    def has(self, name: str) -> bool:
        return self.release.has_module(f"srt.{name}")

    def load(self, name: str) -> Any:
        return self.release.module(f"srt.{name}")

    def _replace_what_needs_a_model(self) -> None:
        for name in filter(self.has, _LOADED_EARLY):
            self.load(name)
        replace_function("get_config", lambda *args, **kwargs: self.model)
        replace_function("get_generation_config", nothing)
        replace_function("get_hf_text_config", lambda config: config)
        replace_function("get_context_length", lambda config: config.max_position_embeddings)
        replace_function("sdsa_index_head_dim", nothing, is_in_all_releases=False)
        self.load("configs.model_config").ModelConfig._verify_quantization = nothing
        # Other models' config classes, which come from transformers, serve `isinstance`.
        architectures = vars(self.load("configs.hybrid_arch"))
        for name, value in architectures.items():
            if name.endswith("Config") and type(value) is Placeholder:
                architectures[name] = type(name, (HuggingFaceConfig,), {})

    def _replace_what_needs_a_machine(self) -> None:
        replace_function("get_device_memory_capacity", lambda *args, **kwargs: _DEVICE_MEMORY_MB)
        replace_function("get_available_gpu_memory", lambda *args, **kwargs: 0.0)
        replace_function("create_scheduler_watchdog", nothing)
        # Asked of CUDA, which the emulated device is not, these would switch its barriers off.
        self.load("managers.utils").is_cuda = lambda: True
        self.envs.SGLANG_ENABLE_WAR_BARRIER.set(
            "is_war_barrier_enabled" not in vars(self.scheduler)
        )
        if bootstrap := vars(self.scheduler).get("bootstrap"):
            bootstrap.init_parallel_runtime = bootstrap.init_layer_runtime = nothing


def replace_function(
    name: str, function: Callable[..., Any], is_in_all_releases: bool = True
) -> None:
    """In every loaded module that defines it or has imported it."""
    spaces = [vars(module) for key, module in sys.modules.items() if key.startswith("sglang.")]
    having = [space for space in spaces if name in space]
    if is_in_all_releases and not having:
        raise CheckError(f"this SGLang has no function {name}, which kvcheck must replace")
    for space in having:
        space[name] = function
