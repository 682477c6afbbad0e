"""A server's start-up: SGLang resolves and validates its arguments, and builds its `Scheduler`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

from kvcheck.errors import CheckError, StartUpRefused, one_line
from kvcheck.model.files import cache_directory
from kvcheck.targets.loading.placeholders import Stub
from kvcheck.targets.sglang.allocators import KVPOOL, drop_in
from kvcheck.targets.sglang.blame import blamed
from kvcheck.targets.sglang.cache import catalog
from kvcheck.targets.sglang.cache.server_setup import core_of
from kvcheck.targets.sglang.kernels import STAND_IN
from kvcheck.targets.sglang.scheduler import sender, settings, storage
from kvcheck.targets.sglang.scheduler.drafter import Verify, build_drafter
from kvcheck.targets.sglang.scheduler.modules import Modules, nothing
from kvcheck.targets.sglang.scheduler.worker import build_worker, group_of_one
from kvoracle import Geometry

_MAMBA_CHUNK = 64  # As in the real kernels.
_STATES_PER_ROW = 5  # The most that a request takes.
_RESERVED = 2  # Tokens for each request of a decode server. Its default would fill the pool.
_GROUPS = ("tp_group", "pp_group", "attn_tp_group", "attn_cp_group", "world_group")
_GROUP_GLOBALS = ("_TP", "_PP", "_ATTN_TP", "_ATTN_CP", "_WORLD", "_MOE_EP", "_MOE_TP", "_MOE_DP")


class Hooks(NamedTuple):
    """In place of the sockets and the model."""

    receive: Callable[[], list[Any]]
    send: Callable[..., None]
    forward: Callable[[Any], Any]
    verify: Verify


def start_up(
    modules: Modules, geometry: Geometry, options: Mapping[str, str], hooks: Hooks, undo: ExitStack
) -> Any:
    """The scheduler, ready for its loop. `undo` takes back its arguments and variables."""
    modules.model = modules.model_of(geometry, int(options.get("mamba_chunk_size", _MAMBA_CHUNK)))
    modules.context.reset_context()
    undo.callback(modules.context.reset_context)
    _set_variables(modules, options, undo)
    if options.get("allocator") == KVPOOL:
        undo.enter_context(patch.object(modules.pools, "SWATokenToKVPoolAllocator", drop_in()))
    if geometry.host_pages or geometry.transfer:
        undo.enter_context(patch("torch.distributed.get_world_size", lambda group=None: 1))
        undo.enter_context(patch("torch.distributed.all_reduce", nothing))
    if geometry.transfer:
        sender.install(modules)
        timeout = modules.envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT
        undo.enter_context(timeout.override(sender.RELEASE_TIMEOUT))
    try:
        scheduler = _start(modules, geometry, options, hooks)
    except CheckError:
        raise
    except (ValueError, AssertionError, RuntimeError) as error:
        raise StartUpRefused(f"SGLang's start-up refuses it: {one_line(error)}") from error
    if geometry.overlap and modules.context.get_schedule().disable_overlap_schedule:
        raise StartUpRefused("SGLang's start-up switches overlap off")
    scheduler.tree_cache.pretty_print = nothing  # It would print the tree into our report.
    if (core := core_of(scheduler.tree_cache)) not in (None, options.get("core", core)):
        raise StartUpRefused(f"SGLang's start-up falls back to its {core} tree core")
    if (
        bool(scheduler.is_hybrid_swa) != geometry.hybrid
        or scheduler.page_size != geometry.page_size
    ):
        raise StartUpRefused("SGLang's start-up chooses another page size, or other pools")
    return scheduler


@blamed
def _start(modules: Modules, geometry: Geometry, options: Mapping[str, str], hooks: Hooks) -> Any:
    server_args = modules.server_args(**_arguments(modules, geometry, options))
    server_args.resolve_once()
    server_args.check_server_args()
    if options["kernels"] == STAND_IN:  # SGLang then writes its rows in torch.
        overrides = modules.load("arg_groups.overrides")
        overrides.declare_resolution(server_args, "kvcheck", attention_backend="torch_native")
    _publish(modules, server_args)

    scheduler_class = _without_weights_or_sockets(modules)
    scheduler: Any = object.__new__(scheduler_class)
    scheduler.kvcheck = SimpleNamespace(geometry=geometry, hooks=hooks)
    scheduler.__init__(server_args, SimpleNamespace(nccl_port=0), **_ranks(scheduler_class))
    return scheduler


def _set_variables(modules: Modules, options: Mapping[str, str], undo: ExitStack) -> None:
    """Those that the trace leaves out too, so that it does not depend on the user's own."""
    envs = modules.envs
    for name in settings.VARIABLES:
        if (field := settings.variable(envs, name)) is not None:
            undo.enter_context(field.override(options.get(name, field.default)))
    if core := options.get("core"):
        undo.enter_context(envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND.override(core))
    if options["cache"] == catalog.UNIFIED and hasattr(envs, "SGLANG_ENABLE_UNIFIED_RADIX_TREE"):
        undo.enter_context(envs.SGLANG_ENABLE_UNIFIED_RADIX_TREE.override(True))


def _arguments(modules: Modules, geometry: Geometry, options: Mapping[str, str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model_path": _empty_folder(),
        "served_model_name": "kvcheck",
        "model_impl": "sglang",
        "dtype": "bfloat16",
        "device": "cuda",
        "attention_backend": "triton",
        "grammar_backend": "none",
        "skip_tokenizer_init": True,
        "enable_return_hidden_states": True,
        "random_seed": 0,
        "page_size": geometry.page_size,
        "max_running_requests": geometry.row_count,
        "disable_overlap_schedule": not geometry.overlap,
        "enable_priority_scheduling": geometry.priority,
        "disable_radix_cache": options["cache"] == catalog.CHUNK,
    }
    if geometry.mamba:
        arguments["max_mamba_cache_size"] = _STATES_PER_ROW * geometry.row_count
    if geometry.host_pages:
        arguments["enable_hierarchical_cache"] = True
    if geometry.transfer:
        arguments |= {"disaggregation_mode": "decode", "num_reserved_decode_tokens": _RESERVED}
        arguments["disaggregation_decode_enable_radix_cache"] = options["cache"] != catalog.CHUNK
    has_storage = geometry.host_pages and options.get(settings.STORAGE) == "true"
    if has_storage or (geometry.transfer and options.get(settings.OFFLOAD) == "true"):
        arguments |= storage.arguments(modules)
    if geometry.streaming:
        arguments["enable_streaming_session"] = True
    for name, text in settings.arguments_in(options).items():
        arguments[name] = settings.parse(modules.flags[name], text)
    if geometry.speculation:
        steps = arguments.setdefault("speculative_num_steps", 1)
        arguments |= {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}
        arguments["speculative_num_draft_tokens"] = steps + 1
        arguments["speculative_draft_model_path"] = _empty_folder()
        del arguments["enable_return_hidden_states"]
    return arguments


@cache
def _empty_folder() -> str:
    """For the model's path. A name that is no folder would be looked up on the Hub."""
    (folder := cache_directory().absolute() / "no-model").mkdir(parents=True, exist_ok=True)
    return str(folder)


def _publish(modules: Modules, server_args: Any) -> None:
    context, group = modules.context, group_of_one()
    if hasattr(context, "SpawnRanks"):
        ranks = context.SpawnRanks(world_rank=0, gpu_id=0)
        context.publish(server_args, role="scheduler", ranks=ranks)
        context.get_parallel().override_permanently(**dict.fromkeys(_GROUPS, group))
    else:
        context.publish(server_args, role="scheduler")
        vars(modules.load("distributed.parallel_state")).update(
            dict.fromkeys(_GROUP_GLOBALS, group)
        )


@cache
def _ranks(scheduler_class: type) -> dict[str, int | None]:
    """Older releases are told theirs."""
    names = inspect.signature(scheduler_class).parameters
    ours = (name for name in names if name == "gpu_id" or name.endswith("_rank"))
    return {name: None if name == "dp_rank" else 0 for name in ours}


@cache
def _without_weights_or_sockets(modules: Modules) -> type:
    """A subclass of `Scheduler`, which keeps its `__init__` and all of its loop."""
    configs, context = modules.load("configs.model_config"), modules.context

    class Replaced:
        kvcheck: Any
        server_args: Any

        def init_model_config(self) -> None:
            if hasattr(context, "process_model_config"):
                self.model_config = context.process_model_config()
            else:
                self.model_config = configs.ModelConfig.from_server_args(self.server_args)
            self.model_config._resolved_model_impl = configs.ModelImpl.SGLANG

        def init_ipc_channels(self, ports: object) -> None:
            socket = Stub("socket", send_output=self.kvcheck.hooks.send)
            inbox = Stub("socket", receive=self.kvcheck.hooks.receive)
            self.ipc_channels = Stub(
                "sockets",
                **dict.fromkeys(("send_to_tokenizer", "send_to_detokenizer"), socket),
                recv_from_tokenizer=inbox,
                recv_from_rpc=None,
                send_metrics_from_scheduler=None,
            )
            self.recv_from_tokenizer, self.load_snapshot_writer = inbox, None

        def init_tp_model_worker(self) -> None:
            ours = self.kvcheck
            self.tp_worker = build_worker(modules, self, ours.geometry, ours.hooks.forward)

        def maybe_init_draft_worker(self) -> None:
            self.draft_worker = self.external_corpus_manager = None
            if self.kvcheck.geometry.speculation:
                self.draft_worker = build_drafter(
                    modules, self.tp_worker, self.kvcheck.hooks.verify
                )

        def init_moe_gemm_config(self) -> None:
            self.require_mlp_sync = False

        init_mamba_backend = init_model_execution_configs = nothing

    base, receiver = modules.scheduler.Scheduler, modules.scheduler.SchedulerRequestReceiver
    modules.release.require(base, "init_ipc_channels", "init_tp_model_worker", "run_event_loop")
    modules.release.require(receiver, "_pull_raw_reqs")
    receiver._pull_raw_reqs = lambda receiver: receiver.recv_from_tokenizer.receive()
    return type(base.__name__, (Replaced, base), {})
