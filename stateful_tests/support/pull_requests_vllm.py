"""Pull requests to vLLM 0.36.0, written without sight of the checker that they test."""

from checkout import Change

_SCHEDULER = "v1/core/sched/scheduler.py"
_MANAGER = "v1/core/kv_cache_manager.py"
_GROUP_MANAGERS = "v1/core/single_type_kv_cache_manager.py"
_POOL = "v1/core/block_pool.py"


def _before(anchor, code):
    return anchor, code + anchor


BUGS: dict[str, tuple[Change, ...]] = {
    "finished-victim-stays-queued": (
        Change(
            "A preempted request that ends on a token in flight stays queued and crashes the "
            "scheduler, when a running request ends in the same step.",
            _SCHEDULER,
            (("if stopped_preempted_reqs:", "elif stopped_preempted_reqs:"),),
        ),
    ),
    "placeholder-for-a-replayed-chunk": (
        Change(
            "Async scheduling expects a token from a chunk that samples none, when a resumed "
            "request's chunk ends between the end of its prompt and the end of its answer so far.",
            "v1/core/sched/async_scheduler.py",
            (
                (
                    "request.is_prefill_chunk",
                    "request.num_computed_tokens < request.num_prompt_tokens",
                ),
            ),
        ),
    ),
    "shared-copy-source-released-once": (
        Change(
            "A block leaks when two requests copy their partial hits from it in the same step.",
            _MANAGER,
            (
                (
                    "[block for pair in pending_copies for block in pair]",
                    "list({b.block_id: b for p in pending_copies for b in p}.values())",
                ),
            ),
        ),
    ),
    "one-lookup-pass-for-three-groups": (
        Change(
            "With full attention and two windows, the first window keeps the blocks of a longer "
            "hit when the second one shortens it.",
            "v1/core/kv_cache_coordinator.py",
            (("attention_groups) == 2", "attention_groups) >= 2"),),
        ),
    ),
    "third-duplicate-keeps-a-stale-entry": (
        Change(
            "A hash still leads to an evicted block when that was the first of three or more "
            "blocks with the hash.",
            _POOL,
            (
                ("            self._cache[key] = next(iter(dup_ids))\n", ""),
                ("del self._dup_ids[key]", "(self._cache[key],) = self._dup_ids.pop(key)"),
            ),
        ),
    ),
    "hash-misses-the-lookahead-token": (
        Change(
            "With EAGLE, a request reads another's draft KV when their prompts first differ "
            "just after a block's end.",
            "v1/core/kv_cache_utils.py",
            (("all_token_ids[end_token_idx])", "all_token_ids[end_token_idx - 1])"),),
        ),
    ),
    "window-hit-rounds-down": (
        Change(
            "A hit lacks the oldest block of its window when the window reaches back more than "
            "a block, and not by whole blocks.",
            _GROUP_MANAGERS,
            (
                (
                    "sliding_window_contiguous_blocks = cdiv(",
                    "sliding_window_contiguous_blocks, _ = divmod(",
                ),
            ),
        ),
    ),
    "local-chunk-freed-a-token-early": (
        Change(
            "Chunked-local attention frees its chunk when a step starts at the chunk's last token, "
            "so a later request in that step can overwrite it.",
            _GROUP_MANAGERS,
            (
                (
                    "num_computed_tokens // self.attention_chunk_size",
                    "(num_computed_tokens + 1) // self.attention_chunk_size",
                ),
            ),
        ),
    ),
    "mamba-cleanup-forgets-a-set": (
        Change(
            "A tidier Mamba cleanup leaves a preempted request marked as allocated, so it loses "
            "its state or crashes after it resumes.",
            _GROUP_MANAGERS,
            (
                (
                    """\
_allocated_block_reqs.discard(request_id)
            self.last_state_block_idx.pop(request_id, None)
            self._num_retired_blocks.pop(request_id, None)
            self._decode_resume_blocks.pop(request_id, None)
            self._mid_block_states.pop(request_id, None)""",
                    "_forget_positions(request_id)",
                ),
                _before(
                    "    def _relocate_speculative_block(",
                    '''\
    def _forget_positions(self, request_id: str) -> None:
        """Drop all that describes the request's block table."""
        for table in (
            self.last_state_block_idx,
            self._num_retired_blocks,
            self._decode_resume_blocks,
            self._mid_block_states,
        ):
            table.pop(request_id, None)

''',
                ),
            ),
        ),
    ),
    "abort-waits-for-a-landed-load": (
        Change(
            "A tidier abort path leaks the blocks of a request that is aborted after its load "
            "has landed and before it is scheduled.",
            _SCHEDULER,
            (
                (
                    """\
waiting.remove_requests(waiting_requests_to_remove)
            self.kv_holding_waiting.remove_requests(waiting_requests_to_remove)
            self.async_kv_waiting.remove_requests(waiting_requests_to_remove)
            self.deferred_waiting.difference_update(""",
                    "_dequeue(",
                ),
                (
                    """\
(
                    self.deferred_loads.pop(request.request_id, None) is None
                    and request.request_id not in self.finished_recving_kv_req_ids
                )
                self.finished_recving_kv_req_ids.discard(request.request_id)
                self.failed_recving_kv_req_ids.discard(""",
                    "self._abandon_load(",
                ),
                _before(
                    "    def _free_request(",
                    '''\
    def _dequeue(self, requests: list[Request]) -> None:
        for queue in (self.waiting, self.kv_holding_waiting, self.async_kv_waiting):
            queue.remove_requests(requests)
        self.deferred_waiting -= set(requests)

    def _abandon_load(self, req_id: str) -> bool:
        """Forget a load, and say whether the worker has yet to report its end."""
        for ids in (self.finished_recving_kv_req_ids, self.failed_recving_kv_req_ids):
            ids.discard(req_id)
        if self.deferred_loads.pop(req_id, None) is not None:
            return False
        return req_id not in self.finished_recving_kv_req_ids

''',
                ),
            ),
        ),
    ),
}

CORRECT: dict[str, tuple[Change, ...]] = {
    "evict-passed-window-blocks-first": (
        Change(
            "Cached blocks that a window has passed are evicted before other cached blocks.",
            _GROUP_MANAGERS,
            (
                (
                    "(freed)\n\n    def remove_skipped_blocks(",
                    "(freed, evict_first=True)\n\n    def remove_skipped_blocks(",
                ),
            ),
        ),
    ),
    "admission-leaves-a-spare-block": (
        Change(
            "While any request runs, admitting another must leave at least one block free.",
            _MANAGER,
            (("= self.watermark_blocks", "= max(self.watermark_blocks, 1)"),),
        ),
    ),
    "two-admissions-a-step": (
        Change(
            "A step admits at most two waiting requests.",
            _SCHEDULER,
            (
                (
                    "take_async_kv = True\n            while True:",
                    "take_async_kv = True\n            while len(scheduled_new_reqs) < 2:",
                ),
            ),
        ),
    ),
    "cache-one-more-window-block": (
        Change(
            "Sparse retention caches one more window block before each boundary.",
            _GROUP_MANAGERS,
            (("start_block, end - need)", "start_block, end - need - 1)"),),
        ),
    ),
    "one-draft-while-others-wait": (
        Change(
            "Without async scheduling, a request verifies only its first draft while others wait.",
            _SCHEDULER,
            (
                _before(
                    "            # Add newly generated spec",
                    """\
            if self.waiting:
                # Leave the token budget to the queue.
                spec_token_ids = spec_token_ids[:1]

""",
                ),
            ),
        ),
    ),
    "rename-the-block-release": (
        Change(
            "The scheduler's method that frees a request's blocks gets a new name.",
            _SCHEDULER,
            (
                ("def _free_request_blocks", "def _release_kv"),
                (
                    "_free_request_blocks(request)\n        del",
                    "_release_kv(request)\n        del",
                ),
                (
                    "_free_request_blocks(request)\n        self",
                    "_release_kv(request)\n        self",
                ),
            ),
        ),
        Change("", "v1/request.py", (("_free_request_blocks", "_release_kv"),)),
    ),
    "move-the-victim-choice": (
        Change(
            "The priority policy's choice of a victim moves to a helper in another module.",
            _SCHEDULER,
            (
                ("import check_stop,", "import check_stop, least_urgent,"),
                (
                    """\
max(
                            self.running,
                            key=lambda r: (r.priority, r.arrival_time),
                        )""",
                    "least_urgent(self.running)",
                ),
            ),
        ),
        Change(
            "",
            "v1/core/sched/utils.py",
            (
                _before(
                    "def check_stop(",
                    '''\
def least_urgent(requests: Sequence[Request]) -> Request:
    """The latest arrival among the requests of the lowest priority."""
    victim = requests[0]
    for other in requests[1:]:
        if (other.priority, other.arrival_time) > (victim.priority, victim.arrival_time):
            victim = other
    return victim


''',
                ),
            ),
        ),
    ),
    "early-returns-in-the-release": (
        Change(
            "Freeing blocks skips those still in use with an early `continue`, and the drain of "
            "deferred frees names its condition.",
            _POOL,
            (
                (
                    """\
== 0:
                if block.block_hash is None or not self.enable_caching or evict_first:""",
                    """\
!= 0:
                continue
            else:
                worth_keeping = self.enable_caching and block.block_hash is not None
                if evict_first or not worth_keeping:""",
                ),
            ),
        ),
        Change(
            "",
            _SCHEDULER,
            (
                (
                    "[0]\n            if fence > self.processed_step_seq:\n                break",
                    """\
[0]
            step_has_run = fence <= self.processed_step_seq
            if not step_has_run:
                return""",
                ),
            ),
        ),
    ),
    "count-evictions": (
        Change(
            "The block pool counts and logs each cached block that it evicts.",
            _POOL,
            (
                _before("        self.medium = medium", "        self.num_evictions = 0\n"),
                _before(
                    "        self._emit_block_removed_events(evicted_hashes)",
                    """\
        self.num_evictions += 1
        logger.debug("Eviction %d takes block %d", self.num_evictions, block.block_id)
""",
                ),
            ),
        ),
    ),
    "clearer-llama-error": (
        Change(
            "Llama's MLP names itself when it refuses an activation.",
            "model_executor/models/llama.py",
            (("Unsupported activation:", "LlamaMLP cannot use the activation"),),
        ),
    ),
}
