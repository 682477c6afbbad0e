"""The engine arguments that each sequence draws, by vLLM's names.

Sizes keep the order that they have in a deployment: there are fewer drafts than a block has tokens,
and a long prompt is longer than a block.
"""

from collections.abc import Mapping
from typing import Any

from kvcheck.errors import CheckError
from kvcheck.model.configuration import DrawnSetting, literal
from kvcheck.targets.vllm import model
from kvcheck.targets.vllm.modules import Modules, field_names
from kvoracle import Feature, Geometry

_ON, _OFF = ("true",), ("false",)
_MOST_DRAFTS = 4
_COUNTS = (
    "max_model_len",
    "max_num_batched_tokens",
    "num_gpu_blocks_override",
    "num_speculative_tokens",
)
_LAYER_COUNTS = tuple(map(str, range(1, 17)))
_CONFIGS = "SchedulerConfig", "CacheConfig", "SpeculativeConfig", "KVTransferConfig"

# Those that are no field of one of vLLM's configurations, with the values that each may have.
OURS = {
    "model": model.SHAPES,
    "window_layers": _LAYER_COUNTS,  # For a deployment. It is not drawn.
    "mamba_layers": (*_LAYER_COUNTS, "only"),
    "mamba_checkpoints": ("true", "false"),  # The kernel can save a state in mid-prompt.
    "aborts": ("mid-step", "between-steps"),
    "method": ("eagle", "ngram"),
    "mamba_cache_mode": ("all", "align"),
}
_NEEDS_FIELD = {"mamba_checkpoints": "prefix_match_unit", "mamba_cache_mode": "mamba_cache_mode"}


def _spelled(*numbers: int) -> tuple[str, ...]:
    return tuple(map(str, dict.fromkeys(numbers)))


def drawn(block: int, is_hybrid: bool) -> list[DrawnSetting]:
    """Start-up must accept each first value."""
    overlap, priority, mamba = Feature.OVERLAP, Feature.PRIORITY, Feature.MAMBA
    speculation, transfer = Feature.SPECULATION, Feature.TRANSFER
    budgets = 2 * block, block, block + 1, max(2, block - 1), 3 * block + 1, 4 * block, 5 * block, 8
    contexts = 4 * block, 3 * block + 1, 3 * block + 2, 4 * block + 2, 6 * block - 1, 8 * block
    settings = [
        DrawnSetting("max_num_batched_tokens", _spelled(*budgets), sequences=5, out_of=6),
        # With few blocks, requests are preempted within a few steps.
        DrawnSetting("num_gpu_blocks_override", _spelled(16, 7, 8, 9, 10, 12, 14, 20), 2),
        DrawnSetting("max_model_len", _spelled(*contexts), 4),
        DrawnSetting("max_num_seqs", ("2", "1", "3", "4"), 5),
        DrawnSetting("long_prefill_token_threshold", _spelled(2 * block, block, block + 1), 2),
        DrawnSetting("long_prefill_token_threshold_adaptive", _ON, 10),
        DrawnSetting("scheduler_reserve_full_isl", _OFF, 2),
        DrawnSetting("enable_prefix_caching", _OFF, 8),
        DrawnSetting("enable_chunked_prefill", _OFF, 6),
        DrawnSetting("watermark", ("0.1",), 10),
        DrawnSetting("cache_aware_admission_window", ("4",), 5),
        DrawnSetting("prefill_schedule_interval", ("2", "3"), 12),
        DrawnSetting("prefix_cache_retention_interval", ("none", "none", "none", "0"), 3, 2),
        DrawnSetting("aborts", ("mid-step",), 2),
        # An urgent request gets in beside a long prompt only if that leaves it some budget.
        DrawnSetting("max_num_batched_tokens", _spelled(6 * block, 8 * block), 5, 4, priority),
        DrawnSetting(
            "long_prefill_token_threshold", _spelled(3 * block, 2 * block + 1), 5, 4, priority
        ),
        DrawnSetting("async_scheduling_depth", ("3",), 3, feature=overlap),
        DrawnSetting("mamba_layers", model.MAMBA_LAYERS, 4, feature=mamba),
        DrawnSetting("mamba_cache_mode", ("all",), 4, feature=mamba),
        DrawnSetting("mamba_checkpoints", _ON, 2, feature=mamba),
        DrawnSetting("enable_mamba_shared_prefix_checkpoint", _ON, 3, feature=mamba),
        DrawnSetting("method", ("eagle",), 2, feature=speculation),
        DrawnSetting("kv_load_failure_policy", ("recompute", "fail"), 4, 3, transfer),
        DrawnSetting("max_num_inflight_kv_loads", ("1", "2"), 6, feature=transfer),
        DrawnSetting("max_async_kv_loads_per_step", ("1",), 6, feature=transfer),
    ]
    if drafts := range(2, min(block, _MOST_DRAFTS + 1)):
        settings.append(
            DrawnSetting("num_speculative_tokens", _spelled(*drafts), 4, 3, speculation)
        )
    if units := [block // parts for parts in (2, 4) if block % parts == 0]:
        settings.append(DrawnSetting("prefix_match_unit", _spelled(*units), 2, feature=mamba))
    if is_hybrid:
        intervals = _spelled(2 * block, 4 * block)
        settings.append(DrawnSetting("model", model.SHAPES, 2))
        settings.append(DrawnSetting("disable_hybrid_kv_cache_manager", _ON, 16))
        settings.append(DrawnSetting("prefix_cache_retention_interval", intervals, 8))
    return settings


NAMES = tuple(dict.fromkeys([*(setting.name for setting in drawn(16, is_hybrid=True)), *OURS]))


def is_in(modules: Modules, name: str) -> bool:
    """Whether this release has the setting."""
    if (name in OURS and name not in _NEEDS_FIELD) or name == "max_model_len":
        return True
    configs = (getattr(modules.config, config) for config in _CONFIGS)
    return any(_NEEDS_FIELD.get(name, name) in field_names(config) for config in configs)


def spelling(name: str, text: str) -> str:
    """The value as a trace spells it. vLLM's own validation judges it at start-up."""
    text = {"yes": "true", "no": "false"}.get(text.lower(), text.lower())
    if name in OURS and text not in OURS[name]:
        raise CheckError(f"option {name} must be one of {', '.join(OURS[name])}, not {text!r}")
    if name in _COUNTS and not (text.isdecimal() and int(text) > 0):
        raise CheckError(f"option {name} must be a whole number above 0, not {text!r}")
    return text


def block_count(geometry: Geometry, options: Mapping[str, str]) -> int:
    """The pages of the trace's full pool, of its SWA pool for each window, and the null block."""
    windows = geometry.swa_pages * int(options.get("window_layers", 1))
    return int(options.get("num_gpu_blocks_override", geometry.pages + windows + 1))


def parsed(options: Mapping[str, str]) -> dict[str, Any]:
    return {name: literal(text) for name, text in options.items()}
