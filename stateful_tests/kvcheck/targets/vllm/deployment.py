"""What `vllm serve` runs for a model and its flags."""

import dataclasses

from kvcheck.errors import CheckError
from kvcheck.model.configuration import Selection, Sizes
from kvcheck.model.deployment import Flags, LayerType, Model
from kvcheck.targets.vllm import settings
from kvcheck.targets.vllm.modules import Modules, field_names
from kvoracle import Feature, Variant

_BUDGET = 8192  # The server's choice on a GPU of 80 GB.
_SCALED_DOWN = {"max_model_len", "num_gpu_blocks_override"}
_NOT_FLAGS = settings.OURS.keys() - {"mamba_cache_mode"}
_WITH_A_DRAFT_LAYER = "eagle", "mtp"


def deployed(modules: Modules, model: Model, flags: Flags) -> tuple[Selection, list[str]]:
    names = [name for name in settings.NAMES if name not in _SCALED_DOWN | _NOT_FLAGS]
    options = {name: value for name in names if (value := flags.take(name))}
    options["max_num_batched_tokens"] = str(
        budget := flags.count("max_num_batched_tokens", _BUDGET)
    )
    features = [Feature.OVERLAP] if flags.is_on("async_scheduling", True) else []
    if (policy := flags.take("scheduling_policy", "fcfs")) not in ("fcfs", "priority"):
        raise CheckError(f"--scheduling-policy must be fcfs or priority, not {policy!r}")
    features += [Feature.PRIORITY] if policy == "priority" else []
    features += [Feature.MAMBA] if LayerType.RECURRENT in model.layers else []
    if speculation := flags.table("speculative_config") or flags.table("sc"):
        features.append(Feature.SPECULATION)
        method = str(speculation.get("method", "eagle"))
        options |= {"method": "eagle"} if any(m in method for m in _WITH_A_DRAFT_LAYER) else {}
        options["num_speculative_tokens"] = str(speculation.get("num_speculative_tokens", 1))
    if transfer := flags.table("kv_transfer_config"):
        features.append(Feature.TRANSFER)
        options |= {n: str(value) for n, value in transfer.items() if n in settings.NAMES}

    variant, sizes = (
        Variant.HYBRID if model.window else Variant.SINGLE,
        Sizes(0, 0, model.window, budget),
    )
    chosen, block_size = tuple((options | _groups(model)).items()), flags.count("block_size", 16)
    configs = filter(dataclasses.is_dataclass, vars(modules.config).values())
    known = {name for config in configs if isinstance(config, type) for name in field_names(config)}
    selection = Selection("scheduler", variant, (block_size,), chosen, sizes, tuple(features))
    return selection, flags.left_over(known)


def _groups(model: Model) -> dict[str, str]:
    """The planner makes groups as large as the rarest kind of layer. Each of ours has one layer."""
    layers, options = model.layers, {}
    full, local = layers[LayerType.FULL], layers[LayerType.WINDOW] or layers[LayerType.CHUNKED]
    if layers[LayerType.WINDOW] and layers[LayerType.CHUNKED]:
        raise CheckError("kvcheck has no model with both sliding and chunked attention")
    if layers[LayerType.CHUNKED]:
        options["model"] = "chunked-local"
    elif local and not full:
        options["model"] = "window-only"
    if full and local > full:
        options["window_layers"] = str(-(-local // full))
    if recurrent := layers[LayerType.RECURRENT]:
        options["mamba_layers"] = str(-(-recurrent // (full or local))) if full or local else "only"
    return options
