"""Edits to vLLM 0.36.0, written without sight of the checker that they test.

PLANTED are new faults, and POLICIES are correct changes.
"""

from checkout import Change

_SCHEDULER = "v1/core/sched/scheduler.py"
_MANAGER = "v1/core/kv_cache_manager.py"
_POOL = "v1/core/block_pool.py"
_GROUPS = "v1/core/single_type_kv_cache_manager.py"

PLANTED: dict[str, Change] = {
    # The scheduler
    "ended-while-preempted-stays-queued": Change(
        "A preempted request that its output in flight then ends is left in the waiting queue, "
        "so the scheduler crashes when it admits it.",
        _SCHEDULER,
        (("self.waiting.remove_requests(stopped_preempted_reqs)", "pass"),),
    ),
    "resumed-before-output-lands": Change(
        "A preempted request may resume while its output is still in flight, so with three or "
        "more steps in flight it is scheduled past the tokens that its worker knows.",
        _SCHEDULER,
        (
            (
                "not request.drop_stale_output:\n                    # Deliv",
                "False:\n                    # Deliv",
            ),
        ),
    ),
    "abort-awaits-finished-load": Change(
        "A request aborted after its KV load was reported, but before it is scheduled again, "
        "waits for a second report and never returns its blocks.",
        _SCHEDULER,
        (("and request.request_id not in self.finished_recving_kv_req_ids", ""),),
    ),
    "padding-overruns-context": Change(
        "The test for room leaves out the padding drafts, so a request admitted with one token "
        "left to compute near the end of the context runs past it.",
        _SCHEDULER,
        (("+ padded_num_tokens", "+ 1"),),
    ),
    "cut-drafts-counted-in-full": Change(
        "Async scheduling expects output for all drafts even when the budget or the context cut "
        "them short, so the request keeps placeholders that no step resolves.",
        "v1/core/sched/async_scheduler.py",
        (
            (
                "len(spec_decode_tokens.get(req_id, ()))",
                "self.num_spec_tokens * (req_id in spec_decode_tokens)",
            ),
        ),
    ),
    # The KV cache manager and the coordinator
    "load-cached-before-arrival": Change(
        "Blocks are cached when their KV load starts, so a request with the same prefix that is "
        "admitted during the load reads blocks that nothing has written.",
        _MANAGER,
        (("if delay_cache_blocks:", "if delay_cache_blocks and not self.enable_caching:"),),
    ),
    "lookahead-not-priced": Change(
        "The test for free blocks leaves out the drafter's lookahead, so the scheduler crashes "
        "when the lookahead alone needs a block from a full pool.",
        _MANAGER,
        (("num_tokens=num_tokens_need_slot", "num_tokens=num_tokens_main_model"),),
    ),
    "hit-reconciled-in-one-pass": Change(
        "With three kinds of group the hit is not checked again after the last one shortens it, "
        "so the second keeps the blocks of a longer hit.",
        "v1/core/kv_cache_coordinator.py",
        (("attention_groups) == 2", "attention_groups) >= 2"),),
    ),
    # The block pool and hashing
    "evicted-twin-keeps-hash": Change(
        "When the first of two blocks with one hash is evicted, the hash still leads to it, so "
        "a later hit reads what its new owner wrote.",
        _POOL,
        (("self._cache[key] = next(iter(dup_ids))", "pass"),),
    ),
    "reset-discounts-null-twice": Change(
        "A reset discounts the null block twice, so it succeeds while exactly one block is in "
        "use, and that request goes on with KV from before the reset.",
        _POOL,
        (("num_used_blocks != 1", "num_used_blocks - 1 > 1"),),
    ),
    "lookahead-hash-drops-salt": Change(
        "A hash that covers the drafter's next token loses its other keys, so under EAGLE "
        "requests with different cache salts share blocks.",
        "v1/core/kv_cache_utils.py",
        (("(extra_keys, request.all_token_ids[", "(None, request.all_token_ids["),),
    ),
    # Sliding-window and chunked-local groups
    "window-hit-rounds-down": Change(
        "A hit asks only for the whole blocks of a window, so when the window reaches part of "
        "the way into one more block, the request reads the null block there.",
        _GROUPS,
        (
            (
                ">= sliding_window_contiguous_blocks:",
                ">= (manager_config.params.sliding_window - 1) // block_size:",
            ),
        ),
    ),
    "local-chunk-freed-a-token-early": Change(
        "A local-attention chunk is freed one token early, so a step that starts on the chunk's "
        "last token uses blocks that were given up.",
        _GROUPS,
        (
            (
                "num_computed_tokens // self.attention_",
                "(num_computed_tokens + 1) // self.attention_",
            ),
        ),
    ),
    # Mamba groups
    "state-hit-in-same-step": Change(
        "Only a partial hit waits for its Mamba state to be written, so a request that hits a "
        "whole block in the step that fills it starts from the wrong state.",
        _GROUPS,
        (
            (
                "bool(new_computed_blocks) and",
                "self._has_partial_local_hit(new_computed_blocks, num_local_computed_tokens) and",
            ),
        ),
    ),
    "mid-block-state-cached": Change(
        "With prefill checkpoints, a chunk that starts inside a block and runs past its end has "
        "that block cached, so a later hit takes a mid-block state for the state at its end.",
        _GROUPS,
        (("0), start_idx + 1", "0), start_idx"),),
    ),
}

POLICIES: dict[str, Change] = {
    "evict-head-first": Change(
        "A request's blocks are freed from the first to the last, so its head is evicted before "
        "its tail.",
        _GROUPS,
        (("reversed(self.pop_blocks_for_free(", "list(self.pop_blocks_for_free("),),
    ),
    "preempt-next-in-line": Change(
        "First-come scheduling preempts the request just behind the one that needs room, not the "
        "newest.",
        _SCHEDULER,
        (
            ("= self.running[-1]", "= self.running[min(req_index + 1, len(self.running) - 1)]"),
            ("preempted_req = self.running.pop()", "self.running.remove(preempted_req)"),
        ),
    ),
    "keep-one-more-window-block": Change(
        "A sliding-window group frees one block later, and its bound per request is one block "
        "higher.",
        _GROUPS,
        (
            (
                "# Remove the blocks that will be skipped",
                "if isinstance(self, SlidingWindowManager):\n"
                "            processed_computed_tokens -= self.block_size\n"
                "        # Remove the blocks that will be skipped",
            ),
            ("cdiv(num_tokens, block_size) + 1", "cdiv(num_tokens, block_size) + 2"),
            ("* tail_blocks)", "* tail_blocks + 1)"),
        ),
    ),
}
