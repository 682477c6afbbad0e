"""Edits to SGLang 1.0.1's scheduler, written without sight of the checker that they test.

PLANTED are new faults, PUT_BACK are old public bugs, and POLICIES are correct changes.
"""

from checkout import Change

_SCHEDULER = "srt/managers/scheduler.py"
_BATCH = "srt/managers/schedule_batch.py"
_REQ = "srt/managers/req.py"
_ADMISSION = "srt/managers/scheduler_components/prefill_admission.py"
_RESULTS = "srt/managers/scheduler_components/batch_result_processor.py"
_RETIRER = "srt/managers/scheduler_components/request_retirer.py"
_BUDGET = "srt/mem_cache/prefill_budget.py"

PLANTED: dict[str, Change] = {
    # Admission
    "prefix-priced-as-evictable": Change(
        "A request's own cached prefix counts as evictable while it is priced, so a long hit "
        "with a long tail is admitted into a busy pool that cannot hold the tail.",
        _ADMISSION,
        (("self._lock_node(req.last_node)", "nullcontext()"),),
    ),
    "window-charge-overwritten": Change(
        "Only the latest admission of a pass is charged to the SWA pool, so three or more "
        "prompts that arrive together can overrun it.",
        _BUDGET,
        (("swa_offset += self.", "swa_offset = self."),),
    ),
    # Retraction and preemption
    "window-cursor-survives-retraction": Change(
        "A request retracted after its window slid keeps its old eviction cursor, so the SWA "
        "slots that its second prefill takes below the cursor are never returned.",
        _REQ,
        (("self.window_evicted_seqlens.clear()", "pass"),),
    ),
    "preempted-for-nothing-is-lost": Change(
        "A preempted request is not queued again when the request that it made room for is "
        "then refused, so it is never answered.",
        _SCHEDULER,
        (
            (
                "admitted.\n            for req in adder.preempt_list",
                "admitted.\n            for req in ()",
            ),
        ),
    ),
    "retraction-forgets-abort": Change(
        "Retraction clears a pending finish, so a request that is aborted and then retracted "
        "before its next result runs on to its end.",
        _REQ,
        (("retraction_count += 1", "retraction_count += 1\n        self.to_finish = None"),),
    ),
    # Abort and flush
    "abort-misses-fresh-prefill": Change(
        "An abort looks only in the running batch, so one that arrives in the iteration after "
        "its request's prefill is lost.",
        _SCHEDULER,
        (("[self.running_batch, self.last_batch]", "[self.running_batch]"),),
    ),
    "aborted-chunk-ends-twice": Change(
        "A prefill's result is streamed for rows that left the batch too, so under overlap a "
        "request aborted in mid-chunk is ended a second time.",
        _RESULTS,
        (
            (
                "self._reqs_still_in_batch(batch, still_in_batch_rows),\n                kv",
                "batch.reqs,\n                kv",
            ),
        ),
    ),
    "flush-right-after-prefill": Change(
        "The idle test forgets the batch just prefilled, so without overlap a flush in the next "
        "iteration goes through and drops a live request.",
        _SCHEDULER,
        (("and (self.last_batch is None or", "and (True or"),),
    ),
    # Chunked and mixed prefill
    "exact-last-chunk-stays-open": Change(
        "A continuing chunk that ends the prompt and exactly fills its budget counts as cut "
        "short, so the request waits for ever for an empty chunk.",
        _ADMISSION,
        (
            (
                "> _rem_tokens\n        new_len = self.",
                ">= _rem_tokens\n        new_len = self.",
            ),
        ),
    ),
    "mixed-decode-unchecked": Change(
        "Decode rows join a mixed batch with no test for room, so the scheduler crashes when "
        "they need new pages that the prefill has just taken.",
        _SCHEDULER,
        ((" and running_batch.check_decode_mem()", ""),),
    ),
    "chunk-evicts-window-edge": Change(
        "With the radix cache off and no overlap, a later chunk evicts one SWA position too "
        "many, and its first token reads a freed slot if that position ends a page.",
        _BATCH,
        (
            (
                "_lag\n                    self._evict_swa(req, pre_len",
                "_lag\n                    self._evict_swa(req, pre_len + 1",
            ),
        ),
    ),
    # The overlap loop
    "last-token-assumed-in-flight": Change(
        "Under overlap, a request one token short of its limit leaves the batch even with no "
        "step in flight, as after another's prefill, and never finishes.",
        _SCHEDULER,
        (("req.inflight_steps > 0", "req.inflight_steps >= 0"),),
    ),
    "mixed-prefix-lags-under-overlap": Change(
        "A mixed batch takes its decode rows' prefix lengths from the requests, which lag a "
        "step under overlap, so attention is given a prefix one token short.",
        _BATCH,
        (
            (
                "s - 1 for s in running_batch.seq_lens_cpu.tolist()",
                "r.seqlen - 1 for r in running_batch.reqs",
            ),
        ),
    ),
    # Results and output
    "last-token-cached-unwritten": Change(
        "A finished request is cached through its last token, whose KV was never computed, so "
        "when that token ends a page a follow-up prompt reads a slot that nothing wrote.",
        "srt/mem_cache/common.py",
        (("up_to=owned_kv_len", "up_to=req.seqlen"),),
    ),
    "eos-test-overwrites-stop-token": Change(
        "The test for EOS overwrites the test for a request's own stop tokens, so output runs "
        "on past them.",
        _REQ,
        (("|= token_id in self.eos_", "= token_id in self.eos_"),),
    ),
}

PUT_BACK: dict[str, Change] = {
    "retraction-leaks-slot-in-flight": Change(
        "Under overlap, a request retracted with a decode step in flight never returns that "
        "step's slot (#11981).",
        _RETIRER,
        (
            (
                "# TODO (csy)",
                "if req.inflight_steps and req.decode_batch_idx:\n"
                "            req.kv.truncate(req.kv.kv_allocated_len - 1)\n"
                "        # TODO (csy)",
            ),
        ),
    ),
    "admission-charges-tokens": Change(
        "Admission charges tokens while the allocator takes pages, so many short prompts at "
        "once overrun the pool (#7397).",
        _BUDGET,
        (
            (
                "immediate = (\n            extend_input_len\n            + self.page_size",
                "immediate = (\n            (raw_extend_input_len or extend_input_len)",
            ),
        ),
    ),
    "full-flag-outlives-abort": Change(
        "The 'batch is full' flag outlives a prompt that could never be admitted and was "
        "aborted, so a later short prompt never runs (#39272).",
        _SCHEDULER,
        (
            ("if running_batch.is_empty():\n            # An", "if False:\n            # An"),
            ("= adder.batch_is_full_after", "= True or adder.batch_is_full_after"),
        ),
    ),
}

POLICIES: dict[str, Change] = {
    "keep-one-more-window-page": Change(
        "SWA eviction keeps one more page behind the sliding window.",
        "srt/mem_cache/kv/alloc/demand.py",
        (("threshold = frontier -", "threshold = frontier - page_size -"),),
    ),
    "retract-longest-output-first": Change(
        "Retraction takes the request with the most output first, not the one with the least.",
        _BATCH,
        (("(len(req.output_ids), -len(", "(-len(req.output_ids), len("),),
    ),
    "reserve-more-for-decoding": Change(
        "Admission reserves a tenth more of what running requests may still decode, up to all "
        "of it.",
        _ADMISSION,
        (("else self.new_token_ratio", "else min(1.0, self.new_token_ratio + 0.1)"),),
    ),
}
