"""What `sglang.launch_server` runs for a model and its flags."""

from types import SimpleNamespace

from kvcheck.errors import CheckError
from kvcheck.model.configuration import Selection, Sizes
from kvcheck.model.deployment import Flags, LayerType, Model, spelled
from kvcheck.targets.sglang.blame import blamed
from kvcheck.targets.sglang.cache import catalog
from kvcheck.targets.sglang.cache.api import if_taken
from kvcheck.targets.sglang.scheduler import settings
from kvcheck.targets.sglang.scheduler.modules import Modules
from kvoracle import Feature, Variant

_CHUNK = 8192  # SGLang's choice on a GPU of 80 GB, which is what start-up is told it has.
_SCALED = ("num_reserved_decode_tokens",)  # With the pools.
_FEATURES = {
    "enable_priority_scheduling": Feature.PRIORITY,
    "speculative_algorithm": Feature.SPECULATION,
    "enable_hierarchical_cache": Feature.HOST,
    "enable_streaming_session": Feature.STREAMING,
}


def deployed(modules: Modules, model: Model, flags: Flags) -> tuple[Selection, list[str]]:
    if (role := flags.take("disaggregation_mode", "null")) not in ("null", "decode"):
        raise CheckError(f"kvcheck drives a decode server, and no --disaggregation-mode {role}")
    features = [feature for name, feature in _FEATURES.items() if flags.is_on(name)]
    if not flags.take("speculative_algorithm", "EAGLE").upper().startswith(("EAGLE", "NEXTN")):
        raise CheckError("kvcheck drives no --speculative-algorithm but EAGLE and NEXTN")
    if flags.count("speculative_eagle_topk", 1) != 1:
        raise CheckError("kvcheck drives EAGLE only with --speculative-eagle-topk 1")
    features += [Feature.TRANSFER] if role == "decode" else []
    features += [] if flags.is_on("disable_overlap_schedule") else [Feature.OVERLAP]
    features += [Feature.MAMBA] if LayerType.RECURRENT in model.layers else []
    has_tree = role != "decode" or flags.is_on("disaggregation_decode_enable_radix_cache")
    cache = (
        catalog.UNIFIED if has_tree and not flags.is_on("disable_radix_cache") else catalog.CHUNK
    )
    given = {name: flags.take(name) for name in settings.ARGUMENTS if name not in _SCALED}
    given[settings.STORAGE] = "true" if flags.take("hicache_storage_backend") else ""
    options = ("cache", cache), *((name, value) for name, value in given.items() if value)

    is_hybrid = not flags.is_on("disable_hybrid_swa_memory") and _has_two_pools(modules, model)
    # SGLang's window leaves out the query's own key.
    sizes = Sizes(window=model.window - 1 if is_hybrid else 0)
    sizes = sizes._replace(chunk=max(0, flags.count("chunked_prefill_size", _CHUNK)))
    variant, page_size = (
        Variant.HYBRID if is_hybrid else Variant.SINGLE,
        flags.count("page_size", 1),
    )

    known = [name for action in modules.flags.values() for name in action.option_strings]
    ignored = flags.left_over(modules.flags)
    for name in ignored:  # Its parser takes any unambiguous beginning of a flag too.
        if not any(each.startswith((name, spelled(f"no_{name[2:]}"))) for each in known):
            raise CheckError(f"this SGLang has no flag {name}")
    return Selection("scheduler", variant, (page_size,), options, sizes, tuple(features)), ignored


@blamed
def _has_two_pools(modules: Modules, model: Model) -> bool:
    """SGLang keeps some models' windows in the full pool."""
    decides = modules.load("configs.model_config").is_hybrid_swa_model
    text_config = if_taken(decides, hf_text_config=SimpleNamespace(**model.text_config))
    return bool(model.window and decides(model.architectures, **text_config))
