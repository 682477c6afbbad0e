"""A decode server's preallocation of one request, by the methods of SGLang's own queue."""

from contextlib import suppress
from functools import cache
from typing import Any

from kvcheck.errors import CheckError
from kvcheck.sync.observer import suspended
from kvcheck.targets.loading.placeholders import Stub
from kvcheck.targets.sglang.cache.api import Api

_METHODS = "_match_prefix_and_lock", "_prealloc_demand", "_reclaim_prealloc_capacity", "_pre_alloc"
_WORKER = Stub("model worker", is_hybrid_swa=True)
_SCHEDULER = Stub(
    "scheduler", tp_worker=_WORKER, enable_hisparse=False, enable_decode_hicache=False
)


@cache
def queue_class(api: Api) -> Any:
    """None in a release that has the steps only inline, in its loop over the queue."""
    with suspended(), suppress(CheckError):
        found = api.find("DecodePreallocQueue", "srt.disaggregation.decode")
        return found if all(hasattr(found, name) for name in _METHODS) else None
    return None


def preallocate(api: Api, tree: Any, req: Any) -> None:
    """As `move_preallocated`, once its budgets have let the request in."""
    allocator, queue = tree.token_to_kv_pool_allocator, object.__new__(queue_class(api))
    has_tail = allocator.page_size > 1
    vars(queue).update(
        tree_cache=tree,
        req_to_token_pool=tree.req_to_token_pool,
        token_to_kv_pool_allocator=allocator,
        scheduler=_SCHEDULER,
        _uses_swa_tail_prealloc=lambda: has_tail,  # It asks the KV pool, which is left out here.
    )
    api.unlock_match(tree, req)  # The queue makes a match of its own.
    with api.context.get_disagg().override(disaggregation_decode_enable_radix_cache=True):
        match = queue._match_prefix_and_lock(req)
        if has_tail and match.l1_prefix_len:
            tree.release_swa(req.lock)
        size, length = allocator.page_size, len(req.origin_input_ids) - match.l1_prefix_len
        demand = queue._prealloc_demand(req, -(-length // size) * size, reserved=False)
        queue._reclaim_prealloc_capacity(demand, req.rid)
        queue._pre_alloc(req, match.prefix_indices, match.l1_prefix_len, match.decode_prefix_len)
        req.kv.protect_prefix(match.decode_prefix_len)
