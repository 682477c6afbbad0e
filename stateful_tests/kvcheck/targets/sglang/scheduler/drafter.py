"""An EAGLE worker with top-k 1, as far as the scheduler sees one."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvcheck.sync import kernel_launch
from kvcheck.targets.sglang.scheduler.modules import Modules, nothing
from kvcheck.targets.sglang.scheduler.results import on_device, verification_result

Verify = Callable[[Any], list[list[int]]]  # For each row, its accepted drafts and one more token.


def build_drafter(modules: Modules, target_worker: Any, verify: Verify) -> Any:
    def forward_batch_generation(batch: Any, on_publish: Any = None, **options: object) -> Any:
        if batch.forward_mode.is_extend():
            result = target_worker.forward_batch_generation(batch)
            result.new_seq_lens, last = batch.seq_lens, result.next_token_ids
        else:
            result = verification_result(modules, batch, tokens := verify(batch))
            last = on_device([own[-1] for own in tokens], torch.int64)
        result.next_draft_input = _draft_input(modules, last)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    drafter = _drafter_class(modules)()
    vars(drafter).update(
        target_worker=target_worker, forward_batch_generation=forward_batch_generation
    )
    return drafter


def _draft_input(modules: Modules, bonus_tokens: Tensor) -> Any:
    zeros = torch.zeros(len(bonus_tokens), 1, device="cuda")
    return modules.load("speculative.eagle_info").EagleDraftInput(
        bonus_tokens=bonus_tokens.to(torch.int32, copy=True),
        topk_p=zeros + 1,
        topk_index=zeros.long(),
        hidden_states=zeros.to(torch.bfloat16).repeat(1, modules.model.hidden_size),
    )


@cache
def _drafter_class(modules: Modules) -> type:
    # Each of these launches a kernel that only speculation needs.
    modules.load("mem_cache.allocation").assign_req_to_token_pool_func = _assign_rows
    modules.load("managers.overlap_utils").gather_spec_extras = _gather
    modules.load("mem_cache.memory_pool").copy_all_layer_kv_cache_func = nothing
    members: dict[str, Any] = {"weight_load_time": 0, "preloaded_weights_bytes": 0}
    members |= {"graph_time_usage": {}, "graph_memory_usage": {}}
    members |= dict.fromkeys(("draft_parallel_layout", "draft_worker", "target_worker"))
    members |= dict.fromkeys(("alloc_memory_pool", "init_attention_backends"), nothing)
    members |= dict.fromkeys(("init_cuda_graphs", "prewarm_sampling"), nothing)
    members["init_hicache_draft_plan"] = nothing
    base = modules.load("speculative.base_spec_worker").BaseSpecWorker
    drafter: Any = type("Drafter", (base,), members)
    drafter.__abstractmethods__ = frozenset()
    return drafter  # type: ignore[no-any-return]


def _assign_rows(
    rows: Tensor, table: Tensor, starts: Tensor, stops: Tensor, slots: Tensor, count: int
) -> None:
    with kernel_launch():
        first = 0
        for row, start, stop in zip(rows.tolist(), starts.tolist(), stops.tolist(), strict=True):
            table[row, start:stop] = slots[first : first + stop - start]
            first += stop - start


def _gather(indices: Tensor, *buffers: Tensor | None) -> Sequence[Tensor | None]:
    return tuple(None if each is None else each[indices] for each in buffers)
