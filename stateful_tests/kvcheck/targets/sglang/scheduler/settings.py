"""The server arguments and environment variables that each sequence draws, by SGLang's names."""

import argparse
from collections.abc import Mapping
from typing import Any

from kvcheck.model.configuration import DrawnSetting
from kvoracle import Feature

_ON = ("true",)
_PREFIX = "SGLANG_"
STORAGE = "hicache_storage"  # Ours: the host tier has kvcheck's storage backend behind it.
OFFLOAD = "disaggregation_decode_enable_offload_kvcache"

# In lower case and without the prefix, each with the names that it has had.
VARIABLES = {
    "swa_eviction_interval": ("SWA_EVICTION_INTERVAL",),
    "release_prefill_swa": (
        "OPT_RELEASE_PREFILL_SWA",
        "OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW",
    ),
    "disable_overlap_after_prefill": (
        "DISABLE_OVERLAP_AFTER_PREFILL",
        "DISABLE_CONSECUTIVE_PREFILL_OVERLAP",
    ),
    "retract_decode_steps": ("RETRACT_DECODE_STEPS",),
    "req_waiting_timeout": ("REQ_WAITING_TIMEOUT",),
    "req_running_timeout": ("REQ_RUNNING_TIMEOUT",),
}


def drawn(page_size: int, has_window: bool) -> list[DrawnSetting]:
    """One with no values takes the release's choices. Start-up must accept each first value."""
    chunks = dict.fromkeys(-(-tokens // page_size) * page_size for tokens in (8, 4, 16, 2, 32))
    chunks |= dict.fromkeys((page_size, 2 * page_size, 4 * page_size))
    sizes = tuple(map(str, chunks))
    priority, overlap = Feature.PRIORITY, Feature.OVERLAP
    host, transfer = Feature.HOST, Feature.TRANSFER
    settings = [
        DrawnSetting(
            "chunked_prefill_size",
            (*sizes, *sizes, *["-1"] * (len(sizes) // 2)),
            sequences=3,
            out_of=5,
        ),
        DrawnSetting("enable_mixed_chunk", _ON, 2),
        # Retraction is rare unless admission is hopeful.
        DrawnSetting("schedule_conservativeness", ("0", "0.1", "0", "0.3"), sequences=3, out_of=4),
        DrawnSetting("schedule_policy", (), 2),
        DrawnSetting("radix_eviction_policy", (), 6),
        DrawnSetting("max_running_requests", ("2", "1", "3", "4"), 4),
        DrawnSetting("max_prefill_tokens", sizes, 8),
        DrawnSetting("prefill_max_requests", ("1", "2"), 10),
        DrawnSetting("prefill_decode_interval", ("1", "3"), 12),
        DrawnSetting("max_queued_requests", ("1", "3"), 12),
        DrawnSetting("stream_interval", ("2", "5"), 8),
        DrawnSetting("retract_decode_steps", ("1", "4"), 3),
        DrawnSetting("req_waiting_timeout", ("0.5",), 20),
        DrawnSetting("req_running_timeout", ("0.8",), 20),
        DrawnSetting("disable_overlap_after_prefill", _ON, 6, feature=overlap),
        # A full batch is what most often leads to preemption.
        DrawnSetting("max_running_requests", ("2", "3"), 3, feature=priority),
        DrawnSetting("retraction_policy", (), 2, feature=priority),
        DrawnSetting("disable_priority_preemption", _ON, 8, feature=priority),
        DrawnSetting("schedule_low_priority_values_first", _ON, 6, feature=priority),
        DrawnSetting("priority_scheduling_preemption_threshold", ("0",), 3, feature=priority),
        DrawnSetting("speculative_num_steps", ("2", "3", "4"), 4, 3, Feature.SPECULATION),
        DrawnSetting("hicache_write_policy", (), 3, 2, host),
        DrawnSetting(STORAGE, _ON, 3, 2, host),
        DrawnSetting("hicache_storage_prefetch_policy", (), 3, 2, host),
        DrawnSetting("num_reserved_decode_tokens", ("0", "1", "8"), 4, 3, transfer),
        DrawnSetting("disaggregation_decode_extra_slots", ("2", "0"), 4, feature=transfer),
        DrawnSetting("disaggregation_decode_polling_interval", ("2",), 8, feature=transfer),
        DrawnSetting("disaggregation_decode_radix_cache_prompt_only", _ON, 8, feature=transfer),
    ]
    if not has_window:  # A request seldom lives to see SGLang's own chunk and interval.
        mamba = Feature.MAMBA
        intervals = tuple(str(-(-tokens // page_size) * page_size) for tokens in (8, 4, 2, 4, 16))
        settings += [
            DrawnSetting("mamba_chunk_size", ("4", "2", "8"), 16, 15, mamba),
            DrawnSetting("mamba_track_interval", intervals, 8, 7, mamba),
            DrawnSetting("max_mamba_cache_size", ("12", "6", "8", "10", "16", "20"), 4, 3, mamba),
            DrawnSetting("mamba_radix_cache_strategy", (), 8, 7, mamba),
            DrawnSetting(OFFLOAD, _ON, 3, feature=transfer),
            DrawnSetting("hybrid_cache_checkpoints_level", ("3",), 2, feature=mamba),
        ]
    if has_window:  # The default interval, 128 tokens, is seldom reached in pools this small.
        settings.append(
            DrawnSetting("swa_eviction_interval", ("1", "2", "8", "1"), sequences=7, out_of=8)
        )
        settings.append(DrawnSetting("release_prefill_swa", _ON, 5))
    return settings


NAMES = tuple(dict.fromkeys(each.name for window in (True, False) for each in drawn(1, window)))
OF_THE_MODEL = ("mamba_chunk_size",)  # It is in its config.json, and is no argument.
ARGUMENTS = tuple(name for name in NAMES if name not in (*VARIABLES, *OF_THE_MODEL, STORAGE))


def variable(envs: Any, name: str) -> Any:
    """SGLang's field for one of `VARIABLES`, or None if this release has none."""
    fields = (getattr(envs, _PREFIX + spelling, None) for spelling in VARIABLES[name])
    return next((field for field in fields if field is not None), None)


def arguments_in(options: Mapping[str, str]) -> dict[str, str]:
    return {name: options[name] for name in ARGUMENTS if name in options}


def parse(flag: argparse.Action, text: str) -> object:
    """As SGLang's command line would. Raises ValueError with the cause."""
    if flag.nargs == 0:
        if text not in ("true", "1", "false", "0"):
            raise ValueError("it is true or false")
        return text in ("true", "1")
    if flag.choices is not None and text not in map(str, flag.choices):
        raise ValueError(f"it is one of {', '.join(map(str, flag.choices))}")
    try:
        return flag.type(text) if callable(flag.type) else text
    except argparse.ArgumentTypeError as error:
        raise ValueError(error) from error
