"""Unmodified SGLang as a target."""

import os
from types import ModuleType

from kvcheck.targets.loading.project import Project
from kvcheck.targets.registration import Registration
from kvcheck.targets.sglang.script import script_head


def _choose_cuda_platform(platforms: ModuleType) -> None:
    """Choose before any module asks, since each keeps the answer. CPU branches have other waits."""
    if hasattr(platforms, "CudaSRTPlatform") and not os.environ.get("SGLANG_PLATFORM"):
        vars(platforms)["_current_platform"] = platforms.CudaSRTPlatform()


PROJECT = Project(
    "sglang",
    "SGLang",
    marker_folder="srt/mem_cache",
    example="0.5.20",
    essential=frozenset({"msgspec", "numpy", "packaging", "torch", "triton", "typing_extensions"}),
    # Model and serving code.
    deferred=(
        "sglang.lang",
        "sglang.srt.compilation",
        "sglang.srt.configs",
        "sglang.srt.connector",
        "sglang.srt.constrained",
        "sglang.srt.entrypoints",
        "sglang.srt.eplb",
        "sglang.srt.function_call",
        "sglang.srt.layers",
        "sglang.srt.lora",
        "sglang.srt.model_loader",
        "sglang.srt.models",
        "sglang.srt.multimodal",
        "sglang.srt.parser",
        "sglang.srt.utils.hf_transformers",
        "sglang.srt.utils.hf_transformers_patches",
        "sglang.srt.utils.hf_transformers_utils",
    ),
    # Their members are stored or passed on, where a placeholder will not do.
    never_deferred=(
        "sglang.srt.configs.model_config",
        "sglang.srt.configs.unlimited_ocr_v2",
        "sglang.srt.lora.lora_registry",
        "sglang.srt.multimodal.modality",
        "sglang.srt.multimodal.cache.prefix_identity",
    ),
    defers_its_root=True,
    after_import={"sglang.srt.platforms": _choose_cuda_platform},
)
ENGINE = Registration(
    "sglang",
    f"{__name__}.target:SGLang",
    PROJECT,
    script_head,
    "need_sort",
    f"{__name__}.regression:start_engine",
)
