"""The layers of the model that is served, and the KV cache that each asks vLLM's planner for."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from kvcheck.targets.vllm.modules import Modules, construct
from kvoracle import Geometry, Variant

_HEAD_SIZE = 16
_BYTES_PER_TOKEN = 2 * _HEAD_SIZE * 2  # K and V, in float16.


class Kind(Enum):
    FULL = auto()
    WINDOW = auto()
    CHUNKED_LOCAL = auto()
    MAMBA = auto()


class Layer(NamedTuple):
    kind: Kind
    reach: int = 0  # Its window or its chunk, in tokens.
    is_narrow: bool = False  # A token takes half the bytes, so the planner doubles its block.


# The `model` setting of a hybrid. Without it there is one full layer and one window.
SHAPES = (
    "two-windows",
    "window-twice",
    "window-only",
    "chunked-local",
    "narrow-full",
    "narrow-window",
)
# The `mamba_layers` setting. Without it there is one, beside the attention layers.
MAMBA_LAYERS = ("2", "3", "only")


def layers_of(geometry: Geometry, settings: Mapping[str, str]) -> dict[str, Layer]:
    """Each becomes a group of its own, unless the hybrid manager is off."""
    layers = _attention_layers(geometry, settings.get("model"))
    layers += layers[-1:] * (int(settings.get("window_layers", 1)) - 1) if geometry.hybrid else []
    if geometry.mamba:
        count = settings.get("mamba_layers", "1")
        layers = (
            [Layer(Kind.MAMBA)] if count == "only" else [Layer(Kind.MAMBA)] * int(count) + layers
        )
    return {f"model.layers.{index}.mixer": layer for index, layer in enumerate(layers)}


def _attention_layers(geometry: Geometry, shape: str | None) -> list[Layer]:
    full, window = Layer(Kind.FULL), Layer(Kind.WINDOW, geometry.window)
    if not geometry.hybrid:
        return [window if geometry.variant is Variant.PURE_SWA else full]
    chunk = geometry.pages_for(geometry.window) * geometry.page_size  # It must be whole blocks.
    return {
        None: [full, window],
        "two-windows": [full, window, window._replace(reach=2 * geometry.window + 1)],
        "window-twice": [window, window, full],
        "window-only": [window],
        "chunked-local": [full, Layer(Kind.CHUNKED_LOCAL, chunk)],
        "narrow-full": [full._replace(is_narrow=True), window],
        "narrow-window": [full, window._replace(is_narrow=True)],
    }[shape]


def page_bytes(layer: Layer, block_size: int) -> int:
    return block_size * _BYTES_PER_TOKEN // (2 if layer.is_narrow else 1)


def kv_cache_of(modules: Modules, layer: Layer, config: Any, checkpoints: bool) -> Any:
    """What the layer's own `get_kv_cache_spec` gives, or its later `get_kv_cache_layer_config`."""
    if layer.kind is Kind.MAMBA:
        return _state_of(modules, config, checkpoints)
    name, reach = {
        Kind.FULL: ("FullAttention", {}),
        Kind.WINDOW: ("SlidingWindow", {"sliding_window": layer.reach}),
        Kind.CHUNKED_LOCAL: ("ChunkedLocalAttention", {"attention_chunk_size": layer.reach}),
    }[layer.kind]
    shape = {
        "block_size": config.cache_config.block_size,
        "num_kv_heads": 1,
        "head_size": _HEAD_SIZE // (2 if layer.is_narrow else 1),
        "dtype": torch.float16,
    }
    manager = getattr(modules.managers, f"{name}Manager")
    if hasattr(manager, "layer_config"):
        return manager.layer_config(modules.specs.AttentionSpec(**shape), **reach)
    return getattr(modules.specs, f"{name}Spec")(**shape, **reach)


def _state_of(modules: Modules, config: Any, checkpoints: bool) -> Any:
    cache, manager = config.cache_config, modules.managers.MambaManager
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    spec = construct(
        modules.specs.MambaSpec,
        block_size=cache.mamba_block_size,
        shapes=((2,), (2,)),
        dtypes=(torch.float16, torch.float16),
        page_size_padded=page_bytes(Layer(Kind.MAMBA), cache.block_size),
        mamba_cache_mode=getattr(cache, "mamba_cache_mode", None),
        num_speculative_blocks=drafts,
    )
    if not hasattr(manager, "layer_config"):
        return spec
    checkpoints &= cache.enable_prefix_caching
    return manager.layer_config(
        spec,
        enable_prefix_caching=cache.enable_prefix_caching,
        num_speculative_blocks=drafts,
        num_prefill_checkpoint_blocks=int(checkpoints),
        prefill_checkpoint_alignment=(
            cache.prefix_match_unit or cache.block_size if checkpoints else None
        ),
    )
