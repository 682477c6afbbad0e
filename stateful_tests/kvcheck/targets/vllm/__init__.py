"""Unmodified vLLM as a target: its `EngineCore`, around a worker that has no weights."""

from kvcheck.targets.loading.project import Project
from kvcheck.targets.registration import Registration

PROJECT = Project(
    "vllm",
    "vLLM",
    marker_folder="v1/core",
    example="0.36.0",
    essential=frozenset(
        {"msgspec", "numpy", "packaging", "pydantic", "pydantic_core", "torch", "typing_extensions"}
    ),
    substitutes={"regex": "re"},
    python_only=True,
    # Model and serving code, and what would load torch's compiler.
    deferred=(
        "vllm._aiter_ops",
        "vllm._custom_ops",
        "vllm.compilation",
        "vllm.entrypoints",
        "vllm.ir",
        "vllm.kernels",
        "vllm.model_executor",
        "vllm.models",
        "vllm.multimodal.media",
        "vllm.multimodal.processing",
        "vllm.parser",
        "vllm.reasoning",
        "vllm.renderers",
        "vllm.tokenizers",
        "vllm.tool_parsers",
        "vllm.transformers_utils",
        "vllm.utils.deep_gemm",
        "vllm.utils.gpu_sync_debug",
        "vllm.v1.executor",
        "vllm.v1.structured_output.backend_guidance",
        "vllm.v1.structured_output.backend_xgrammar",
    ),
    # The first patches torch and the environment, and the second sets up process groups.
    skip_init=("vllm", "vllm.distributed"),
    environment={"VLLM_CONFIGURE_LOGGING": "0", "VLLM_PLUGINS": ""},
)
ENGINE = Registration(
    "vllm", f"{__name__}.target:VLLM", PROJECT, test_part=f"{__name__}.regression:start_engine"
)
