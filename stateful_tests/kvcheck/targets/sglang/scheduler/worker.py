"""The model worker. Its pools are built by SGLang's own configurator, and its forward is data."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from kvcheck.targets.loading.placeholders import Stub
from kvcheck.targets.sglang.cache.api import if_taken
from kvcheck.targets.sglang.scheduler.modules import Modules, nothing
from kvoracle import Geometry


def group_of_one() -> Any:
    """A process group."""
    return Stub(
        "process group",
        world_size=1,
        ranks=[0],
        **dict.fromkeys(("rank", "rank_in_group", "first_rank"), 0),
        **dict.fromkeys(("cpu_group", "device_group")),
        **dict.fromkeys(("is_first_rank", "is_last_rank"), True),
    )


def build_worker(
    modules: Modules, scheduler: Any, geometry: Geometry, forward: Callable[[Any], Any]
) -> Any:
    """A `TpModelWorker` whose `__init__`, which loads the weights, has not run."""
    worker = object.__new__(modules.load("managers.tp_worker").TpModelWorker)
    shared = {"server_args": scheduler.server_args, "model_config": scheduler.model_config}
    shared |= {"ps": vars(scheduler).get("ps"), "device": "cuda"}
    vars(worker).update(
        shared,
        _model_runner=Runner(modules, geometry, shared),
        model_runner_list=[],
        random_seed=0,
        dllm_algorithm=None,
        hicache_layer_transfer_counter=None,
        forward_batch_generation=lambda batch, **options: forward(batch),
    )
    return worker


class Runner(Stub):
    """What the scheduler reads of a `ModelRunner`."""

    def __init__(self, modules: Modules, geometry: Geometry, shared: dict[str, Any]) -> None:
        algorithms = modules.load("speculative.spec_info").SpeculativeAlgorithm
        super().__init__(
            "model runner",
            **shared,
            _modules=modules,
            _geometry=geometry,
            model=SimpleNamespace(),
            is_hybrid_swa=shared["model_config"].is_hybrid_swa,
            sliding_window_size=geometry.window or None,
            forward_stream=torch.cuda.Stream(),  # type: ignore[no-untyped-call]
            spec_algorithm=algorithms.from_string("EAGLE" if geometry.speculation else None),
            prefill_aware_swa=False,
            kv_cache_dtype_str="auto",
            **dict.fromkeys(("memory_pool_config", "req_to_token_pool", "attn_backend")),
            **dict.fromkeys(("token_to_kv_pool_allocator", "canary_manager")),
            **dict.fromkeys(("shared_read_done_event", "hisparse_coordinator")),
            **dict.fromkeys(("mtp_draft_device_pools", "mtp_draft_mamba_pools"), ()),
            **dict.fromkeys(("weight_load_time", "weight_load_mem_usage"), 0),
            preloaded_weights_bytes=0,
            graph_memory_usage={},
            graph_time_usage={},
            **dict.fromkeys(("account_preloaded_weights", "init_attention_backends"), nothing),
            **dict.fromkeys(("init_cuda_graphs", "prewarm_sampling"), nothing),
        )

    def alloc_memory_pool(self, *args: object, **kwargs: object) -> None:
        modules, geometry = self._modules, self._geometry
        self.kv_cache_configurator = configurator = self._configurator()
        configurator.geometry = geometry
        pools = configurator.configure(pre_model_load_memory=0)
        vars(self).update({name: getattr(pools, name) for name in pools.__struct_fields__})

        self.logical_max_total_num_tokens = capacity = geometry.pages * geometry.page_size
        if geometry.hybrid and hasattr(configurator, "hybrid_swa_token_capacity"):
            capacity = configurator.hybrid_swa_token_capacity(
                allocator=self.token_to_kv_pool_allocator,
                full_capacity=capacity,
                swa_capacity=geometry.swa_pages * geometry.page_size,
            )
        self.effective_logical_max_total_num_tokens = capacity
        self.effective_max_total_num_tokens = self.max_token_pool_size = capacity

        embeddings = modules.load("model_executor.model_runner_components.ngram_embedding_manager")
        self.ngram_embedding_manager = self._call(embeddings.NgramEmbeddingManager.from_model)

    def _configurator(self) -> Any:
        layers = self._modules.load("model_executor.model_runner_components.layer_setup")
        return self._call(
            _sized_configurator(self._modules),
            layer_info=self._call(layers.resolve_layer_indices, is_draft_worker=False),
            page_size=self._geometry.page_size,
            pp_group=group_of_one(),
            spec_aux_config=SimpleNamespace(
                eagle_draft_num_layers=None, dflash_draft_num_layers=None
            ),
            gpu_id=0,
            sampling_params_pool=None,
            **dict.fromkeys(("attn_dp_size", "pp_size"), 1),
            **dict.fromkeys(("kv_cache_dtype", "model_dtype"), torch.bfloat16),
            **dict.fromkeys(("is_draft_worker", "post_capture_kv_active"), False),
            **dict.fromkeys(("is_hybrid_swa_compress", "use_mla_backend"), False),
        )

    def _call(self, function: Any, **more: Any) -> Any:
        """With whichever of the runner's attributes, and of `more`, this release takes."""
        return function(**if_taken(function, **vars(self) | more))


@cache
def _sized_configurator(modules: Modules) -> type:
    """SGLang's, but with the trace's pool sizes in place of what fits the device's memory."""
    base = modules.pools.KVCacheConfigurator
    sizing = modules.load("model_executor.pool_configurator")
    returns_a_pair = "tuple" in str(base._resolve_memory_pool_config.__annotations__["return"])

    def resolve(configurator: Any, free_memory: object) -> Any:
        geometry, hybrid = configurator.geometry, {}
        size, size_swa = (n * geometry.page_size for n in (geometry.pages, geometry.swa_pages))
        if geometry.hybrid:
            hybrid = {"full_max_total_num_tokens": size, "swa_max_total_num_tokens": size_swa}
            validate = getattr(sizing.MemoryPoolConfigurator, "validate_swa_pool_size", nothing)
            validate(size_swa, geometry.window, geometry.page_size)
        most = configurator.resolve_max_num_reqs(size)
        config = sizing.MemoryPoolConfig(
            max_total_num_tokens=size, max_running_requests=most, **hybrid
        )
        return (config, None) if returns_a_pair else config

    return type(base.__name__, (base,), {"_resolve_memory_pool_config": resolve})
