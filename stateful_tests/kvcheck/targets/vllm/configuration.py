"""A `VllmConfig`, made by vLLM's own constructors so that all of their validation runs.

Only `ModelConfig` and `SpeculativeConfig` are made without theirs, which read a model's files.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from pydantic.fields import FieldInfo

from kvcheck.errors import StartUpRefused
from kvcheck.targets.vllm import connector, settings
from kvcheck.targets.vllm.model import Kind, Layer
from kvcheck.targets.vllm.modules import Modules, construct, field_names, nothing
from kvoracle import Geometry

_AUTO = -1  # As `--max-model-len auto`: the longest that the pool can serve.
_VOCABULARY = 256


def vllm_config(
    modules: Modules,
    geometry: Geometry,
    layers: Collection[Layer],
    options: Mapping[str, str],
    executor: type,
) -> Any:
    configs, given = modules.config, settings.parsed(options)
    # A model with no full attention could serve any length from a pool.
    context = given.get(
        "max_model_len", 2 * settings.block_count(geometry, options) * geometry.page_size
    )
    model = _model_config(modules, layers, context, given.get("max_model_len", _AUTO))
    model.supports_mamba_prefix_caching = given.get("mamba_cache_mode") == "all"

    budget = given.get("max_num_batched_tokens", context + geometry.page_size)
    if given.get("enable_chunked_prefill") is False:  # Then it must take any prompt whole.
        budget = max(budget, context + geometry.page_size)
    scheduling = {"max_num_seqs": min(budget, geometry.row_count)} | given
    scheduling |= {"max_num_batched_tokens": budget, "async_scheduling": geometry.overlap}
    scheduling["policy"] = "priority" if geometry.priority else "fcfs"
    scheduling = {n: v for n, v in scheduling.items() if n in field_names(configs.SchedulerConfig)}

    parts = {
        "model_config": model,
        "scheduler_config": configs.SchedulerConfig(
            max_model_len=context, is_encoder_decoder=False, **scheduling
        ),
        "cache_config": construct(configs.CacheConfig, block_size=geometry.page_size, **given),
        "device_config": configs.DeviceConfig(device="cpu"),
        "parallel_config": configs.ParallelConfig(distributed_executor_backend=executor),
    }
    if geometry.speculation:
        parts["speculative_config"] = _unchecked(
            configs.SpeculativeConfig,
            # Older releases can run ngram beside async scheduling only in its GPU form.
            method=given.get("method", "ngram_gpu" if geometry.overlap else "ngram"),
            num_speculative_tokens=given.get("num_speculative_tokens", 1),
            target_model_config=model,
            draft_model_config=model,
            **dict.fromkeys(
                ("target_parallel_config", "draft_parallel_config"), parts["parallel_config"]
            ),
        )
    if geometry.transfer:
        parts["kv_transfer_config"] = construct(
            configs.KVTransferConfig,
            kv_connector=connector.register(modules),
            kv_role="kv_consumer",
            engine_id="kvcheck",
            **given,
        )
    config = configs.VllmConfig(**parts)
    if given.get("mamba_cache_mode") == "all" and (geometry.speculation or geometry.transfer):
        raise StartUpRefused("kvcheck does not follow mamba_cache_mode=all with drafts or loads")
    return config


def _model_config(modules: Modules, layers: Collection[Layer], context: int, asked: int) -> Any:
    kinds = {layer.kind for layer in layers}
    chunks = [layer.reach for layer in layers if layer.kind is Kind.CHUNKED_LOCAL]
    return _unchecked(
        _plain_model(modules.config.ModelConfig),
        model="kvcheck",
        tokenizer="kvcheck",
        runner_type="generate",
        dtype=torch.float16,
        max_model_len=context,
        original_max_model_len=asked,
        is_hybrid=Kind.MAMBA in kinds and len(kinds) > 1,
        has_inner_state=Kind.MAMBA in kinds,
        attention_chunk_size=chunks[0] if chunks else None,
        enforce_eager=True,
        skip_tokenizer_init=True,
        architectures=[],
        hf_config=SimpleNamespace(),
        hf_text_config=SimpleNamespace(),
        get_vocab_size=lambda: _VOCABULARY,
        get_hidden_size=lambda: 0,
        get_num_experts=lambda: 0,
    )


@cache
def _plain_model(model_config: type) -> type:
    """A text decoder with nothing special: each question to it is answered with None."""
    members: dict[str, Any] = {"__getattr__": _none_unless_special}
    for name, member in vars(model_config).items():
        if isinstance(member, property | cached_property):
            members[name] = None
        elif isinstance(member, FunctionType) and not name.startswith("__"):
            members[name] = nothing
    return type(model_config.__name__, (model_config,), members)


def _none_unless_special(model: object, name: str) -> None:
    if name.startswith("__"):
        raise AttributeError(name)


def _unchecked(kind: type, **values: Any) -> Any:
    """An instance with its fields' defaults, for which no validation has run."""
    instance: Any = object.__new__(kind)
    vars(instance).update({name: make() for name, make in _defaults(kind).items()}, **values)
    return instance


@cache
def _defaults(kind: type) -> dict[str, Callable[[], Any]]:
    def maker(field: Any) -> Any:
        if isinstance(field.default, FieldInfo):
            return nothing if field.default.is_required() else maker(field.default)
        if callable(field.default_factory):
            return field.default_factory
        return nothing if field.default is dataclasses.MISSING else lambda: field.default

    return {field.name: maker(field) for field in dataclasses.fields(kind)}
