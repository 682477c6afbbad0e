"""What a server does at start-up: publish its arguments, and build its rows and its cache."""

import copy
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import torch

from kvcheck.errors import CheckError
from kvcheck.sync import SyncWatch
from kvcheck.sync.emulated import streams
from kvcheck.sync.observer import suspended
from kvcheck.sync.versions import INSTALLED
from kvcheck.targets.loading.placeholders import Stub
from kvcheck.targets.loading.release import Release
from kvcheck.targets.sglang import host_pools
from kvcheck.targets.sglang.allocators import OWN, Allocators
from kvcheck.targets.sglang.cache import catalog, native
from kvcheck.targets.sglang.cache.api import Api, if_taken, parameter
from kvcheck.targets.sglang.kernels import STAND_IN
from kvcheck.targets.sglang.tenancy import take_over
from kvoracle import Geometry, Variant

_SERVER_ARGUMENTS = {
    # With this backend SGLang writes its rows in torch, so that takes no stand-in.
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "chunked_prefill_size": 8192,
    "page_size": 1,
}
_WORKER = Stub("model worker", register_hicache_layer_transfer_counter=lambda counter: None)
_REGISTRY = "srt.mem_cache.registry"
_RUST_EXTENSION = "srt.mem_cache.rust_tree_core.extension"


class CoreFellBack(CheckError):
    """SGLang built another tree core than the one that it was asked for."""


class ServerSetup:
    """Make this once. It holds SGLang's process-wide settings, which follow the latest `build`."""

    def __init__(self, release: Release, allocators: Allocators, device: str) -> None:
        # The default interval, 128 tokens, is never reached in pools this small.
        os.environ["SGLANG_SWA_EVICTION_INTERVAL"] = "1"
        os.environ.setdefault("SGLANG_RUST_BUILD_MODE", "never")  # Or a checkout may start cargo.
        self._release = release
        self._allocators = allocators
        self._device = device
        self._settings = take_over()
        self._server_args: Any = None
        self.transfers: list[host_pools.Transfer] = []  # That the latest cache has launched.
        with suspended():
            self.api = api = Api(release)
            self._publish()
            self._rows = api.find("ReqToTokenPool", "srt.mem_cache.memory_pool")
            self._params = api.find("CacheInitParams", "srt.mem_cache.cache_init_params")
            self._build_context = api.find("TreeCacheBuildContext", _REGISTRY)
            self._factory = api.find("create_tree_cache", _REGISTRY)
            self._unified = api.find("UnifiedRadixCache", "srt.mem_cache.unified_radix_cache")
            self._storage_of = None
            if release.has_module("srt.mem_cache.static_kv_storage"):
                self._storage_of = api.find("kv_storage_of", "srt.mem_cache.static_kv_storage")
            if device == "cpu" and release.has_module(_RUST_EXTENSION):
                with suppress(Exception):  # Where it cannot load, SGLang will find that too.
                    native.emulate_device(release.module(_RUST_EXTENSION).bindings)

    @cached_property
    def why_no_rust(self) -> str | None:
        """Why the release's Rust core cannot run here. None too if it has none."""
        if catalog.RUST not in catalog.cores(self._release):
            return None
        try:
            with SyncWatch(emulate=self._device == "cpu"):
                self.build(Geometry(Variant.SINGLE, 1, 1), catalog.UNIFIED, catalog.RUST)
        except Exception as error:
            if not catalog.has_built_rust(self._release):
                return "it is not built for this Python"
            if isinstance(error, CoreFellBack) or INSTALLED not in self._release.torch_pin:
                return f"it does not work here, with torch {INSTALLED}"
            # Any other error shows when the search builds it, with its cause.
        return None

    def build(
        self,
        geometry: Geometry,
        cache: str | None = None,
        core: str | None = None,
        *,
        need_sort: bool = False,
        kernels: str | None = None,
        allocator_kind: str = OWN,
        write_policy: str = catalog.WRITE_THROUGH,
    ) -> Any:
        """A cache on "cuda", with its allocator and rows. None means what a server would choose."""
        size = geometry.page_size
        if core is None and self.why_no_rust:  # SGLang may try it, though it is for another torch.
            core = catalog.PYTHON
        take_over()
        self._publish()
        self.override("schedule", page_size=size)
        self.override("memory", disable_radix_cache=cache == catalog.CHUNK)
        kernels = kernels or self._allocators.kernel_modes[0]
        if kernels != STAND_IN:  # As with the backends that servers use, kernels write the rows.
            bag = self.api.context.get_exec().kernel
            self._settings.enter_context(bag.override(attention_backend="triton"))
        kv_pool = None
        if geometry.host_pages:
            self.override(
                "memory", enable_hierarchical_cache=True, hicache_write_policy=write_policy
            )
            kv_pool = self._device_pool(geometry)
        allocator = self._allocators.build(
            geometry.variant,
            size=geometry.pages * size,
            size_swa=(geometry.swa_pages or geometry.pages) * size,
            page_size=size,
            need_sort=need_sort,
            kernels=kernels,
            allocator=allocator_kind,
            kv_pool=kv_pool,
        )
        width = {parameter(self._rows, "row_width", "max_context_len"): geometry.row_length}
        rows = self._rows(
            geometry.row_count,
            device=self._allocators.placement,
            enable_memory_saver=False,
            **width,
        )
        window = geometry.window or None
        if self._storage_of is not None:
            self._storage_of(rows, allocator).bind_window_retention(window, None)
        params = self._params(
            disable=cache == catalog.CHUNK,
            req_to_token_pool=rows,
            token_to_kv_pool_allocator=allocator,
            page_size=size,
            is_eagle=geometry.bigram,
            sliding_window_size=window,
            chunked_prefill_size=_SERVER_ARGUMENTS["chunked_prefill_size"],
        )
        if cache == catalog.RADIX:
            module, name = catalog.RADIX_CLASSES[geometry.variant]
            return self.api.find(name, module)(params)
        host = self._host_tier(geometry, write_policy) if geometry.host_pages else nullcontext()
        with self._choosing(cache, core), host:
            tree = self._factory(self._context_for(geometry, params))
        if cache == catalog.UNIFIED and not isinstance(tree, self._unified):
            raise CheckError(f"SGLang built {type(tree).__name__}, not UnifiedRadixCache")
        if geometry.host_pages and tree.cache_controller.write_policy != write_policy:
            raise CheckError(f"SGLang did not take the write policy {write_policy}")
        if core is not None and core_of(tree) not in (core, None):
            raise CoreFellBack(
                f"SGLang will not run its {core} tree core here, and fell back to {core_of(tree)}"
            )
        return tree

    def override(self, group: str, **arguments: Any) -> None:
        """Change server arguments of that group, until the next `build`."""
        bag = getattr(self.api.context, f"get_{group}")()
        self._settings.enter_context(bag.override(**arguments))

    def _device_pool(self, geometry: Geometry) -> Any:
        """With one layer of each kind, so that each copy is one launch for each pool."""
        size, find = geometry.page_size, self.api.find
        shape = {"size": geometry.pages * size, "page_size": size, "dtype": torch.float16}
        shape |= {"device": self._allocators.placement, "head_num": 1, "head_dim": 1}
        if not geometry.hybrid:
            pool = find("MHATokenToKVPool", "srt.mem_cache.memory_pool")
            return pool(**shape, layer_num=1, enable_memory_saver=False)
        layers = {"full_attention_layer_ids": [0], "swa_attention_layer_ids": [1]}
        pool = find("SWAKVPool", "srt.mem_cache.swa_memory_pool")
        return pool(**shape, **layers, size_swa=geometry.swa_pages * size)

    def _host_tier(self, geometry: Geometry, write_policy: str) -> AbstractContextManager[object]:
        self.transfers = log = []

        def launch(to_host: bool, pool: Any, host: list[int], device: list[int]) -> None:
            awaited = to_host and write_policy == catalog.WRITE_BACK
            log.append(host_pools.Transfer(to_host, pool.label, host, device, awaited))
            streams.current_stream().launch(log[-1])

        pages = {host_pools.FULL: geometry.host_pages, host_pools.SWA: geometry.host_swa_pages}
        return host_pools.supplied(self._release, pages, launch)

    def _publish(self) -> None:
        """Only at first, and after a scheduler has had the process."""
        context = self.api.context.get_context()
        with suppress(ValueError):  # It has none.
            if context.server_args is self._server_args:
                return
        with suspended():
            arguments = {**_SERVER_ARGUMENTS, "device": self._allocators.placement}
            self._server_args = context.override_server_args(**arguments).install()

    def _context_for(self, geometry: Geometry, params: Any) -> Any:
        full_tokens = geometry.pages * geometry.page_size
        server_args = self._server_args
        # One release reads the policy from its start-up record, which takes no override.
        if geometry.host_pages and "hicache_write_policy" in getattr(server_args, "__dict__", ()):
            server_args = copy.copy(server_args)
            policy = self.api.context.get_memory().hicache_write_policy
            vars(server_args)["hicache_write_policy"] = policy
        return self._build_context(
            server_args=server_args,
            params=params,
            is_hybrid_swa=geometry.variant is not Variant.SINGLE,
            is_hybrid_ssm=False,
            enable_hierarchical_cache=geometry.host_pages > 0,
            disable_radix_cache=params.disable,
            tp_worker=_WORKER,
            model_config=self.api.model_config,
            tp_size=1,
            tp_rank=0,
            tp_group=None,
            full_tokens_per_layer=0 if geometry.variant is Variant.PURE_SWA else full_tokens,
            **if_taken(
                self._build_context, effective_chunked_prefill_size=params.chunked_prefill_size
            ),
        )

    @contextmanager
    def _choosing(self, cache: str | None, core: str | None) -> Iterator[None]:
        envs = self.api.envs
        with ExitStack() as stack:
            if core is not None:
                stack.enter_context(envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND.override(core))
            if cache == catalog.UNIFIED and hasattr(envs, "SGLANG_ENABLE_UNIFIED_RADIX_TREE"):
                stack.enter_context(envs.SGLANG_ENABLE_UNIFIED_RADIX_TREE.override(True))
            yield


def core_of(tree: Any) -> str | None:
    """The tree core that it really has, if it has one."""
    if not hasattr(tree, "tree_core"):
        return None
    name = type(tree.tree_core).__name__
    known = {"UnifiedTreeCore": catalog.PYTHON, "RustUnifiedTreeCore": catalog.RUST}
    if name not in known:
        raise CheckError(f"SGLang built the tree core {name}, which kvcheck cannot read")
    return known[name]
