"""Pull requests to SGLang 1.0.1, written without sight of the checker that they test."""

from checkout import Change

PAGED = "srt/mem_cache/allocator/paged.py"
SWA_ALLOCATOR = "srt/mem_cache/allocator/swa.py"
FULL_COMPONENT = "srt/mem_cache/unified_cache/components/full.py"
SWA_COMPONENT = "srt/mem_cache/unified_cache/components/swa.py"
RELEASE = "srt/mem_cache/common.py"
SCHEDULER = "srt/managers/scheduler.py"
BATCH = "srt/managers/schedule_batch.py"
ADMISSION = "srt/managers/scheduler_components/prefill_admission.py"
RESULTS = "srt/managers/scheduler_components/batch_result_processor.py"

BUGS: dict[str, tuple[Change, ...]] = {
    "tighter-page-bound": (
        Change(
            "The quick bound on new pages forgets that each request may open one, so a batch of "
            "short extensions reads past the end of a nearly empty free list.",
            PAGED,
            (("self.page_size + bs + 1", "self.page_size + 2"),),
        ),
    ),
    "tidy-group-end": (
        Change(
            "A refactor of free groups turns an `if` into an `elif`, so a group with both segment "
            "and set-shaped frees leaks the latter's SWA pages, above page size 1.",
            SWA_ALLOCATOR,
            (
                (
                    "        self.swa_free_group = []\n"
                    "        self.swa_page_ids_group = []\n"
                    "        # No",
                    "        self._take_swa_piles()\n        # No",
                ),
                (
                    "        if self.swa_page_ids_group:\n"
                    "            swa_page_ids_group = self.swa_page_ids_group\n"
                    "            self.swa_page_ids_group = []\n",
                    "        page_pile, slot_pile = self._take_swa_piles()\n"
                    "        if page_pile:\n",
                ),
                ("cat(swa_page_ids_group)", "cat(page_pile)"),
                (
                    "if self.swa_free_group:\n"
                    "            swa_free_group = self.swa_free_group\n"
                    "            self.swa_free_group = []\n",
                    "elif slot_pile:\n",
                ),
                ("cat(swa_free_group)", "cat(slot_pile)"),
                (
                    "    def _expand_to_full_pages(",
                    "    def _take_swa_piles(self):\n"
                    '        """Hand over the deferred SWA pages and slots, and start afresh."""\n'
                    "        piles = self.swa_page_ids_group, self.swa_free_group\n"
                    "        self.swa_page_ids_group, self.swa_free_group = [], []\n"
                    "        return piles\n"
                    "\n"
                    "    def _expand_to_full_pages(",
                ),
            ),
        ),
    ),
    "match-counts-across-tombstones": (
        Change(
            "A tombstone no longer resets the count of live tokens, so a match that ends less "
            "than a window after one is accepted, and attention reads freed SWA slots.",
            SWA_COMPONENT,
            (('                state["len"] = 0\n', ""),),
        ),
    ),
    "discount-the-inserters-lock": (
        Change(
            "An insert takes a tombstone's only lock for its own, so it frees full pages that one "
            "other running request still reads.",
            SWA_COMPONENT,
            (("full_cd.lock_ref > 0", "full_cd.lock_ref > 1"),),
        ),
    ),
    "split-up-release": (
        Change(
            "A refactor of a request's release returns early if the cache owns its whole row, "
            "and so leaks the lock of one that ends on a page boundary.",
            RELEASE,
            (
                (
                    "def release_kv_cache(",
                    "def _storage(cache: BasePrefixCache):\n"
                    "    rows, slots = cache.req_to_token_pool, cache.token_to_kv_pool_allocator\n"
                    "    return kv_storage_of(rows, slots)\n"
                    "\n\n"
                    "def _leave_tree(req: Req, cache: BasePrefixCache, end: int) -> None:\n"
                    '    """Free the slots that the tree did not take, and let go of it."""\n'
                    "    start = req.kv.cache_protected_len\n"
                    "    if start >= end:\n"
                    "        return\n"
                    "    base = req.kv_rotation_base\n"
                    "    cache.free_kv_row(req.kv, [(start, end)], rotation_base=base)\n"
                    "    held, req.lock = req.lock, None\n"
                    "    cache.unlock(held)\n"
                    "\n\n"
                    "def release_kv_cache(",
                ),
                (
                    "tree_cache.free_kv_row(\n"
                    "        req.kv,\n"
                    "        [(req.kv.cache_protected_len, owned_kv_len)],\n"
                    "        rotation_base=req.kv_rotation_base,\n"
                    "    )\n"
                    "    tree_cache.unlock(req.lock)\n"
                    "    req.lock = None",
                    "_leave_tree(req, tree_cache, owned_kv_len)",
                ),
                (
                    "kv_storage_of(\n"
                    "        tree_cache.req_to_token_pool, tree_cache.token_to_kv_pool_allocator\n"
                    "    ).release_row",
                    "_storage(tree_cache).release_row",
                ),
            ),
        ),
    ),
    "requeue-victims-once": (
        Change(
            "Preempted requests are requeued only after a pass that admits something, so they are "
            "lost if the request that displaced them still does not fit.",
            SCHEDULER,
            (
                (
                    "            for req in adder.preempt_list:\n"
                    "                self._add_request_to_queue(req)\n"
                    "            #",
                    "            #",
                ),
            ),
        ),
    ),
    "last-chunk-off-by-one": (
        Change(
            "A last chunk that exactly fills the budget counts as truncated, so its request stays "
            "chunked with nothing left to compute and never ends.",
            ADMISSION,
            (
                (
                    "> _rem_tokens\n        new_len = self.floor",
                    ">= _rem_tokens\n        new_len = self.floor",
                ),
            ),
        ),
    ),
    "abort-scans-one-batch": (
        Change(
            "An abort looks only in the running batch, so it is lost if it comes right after the "
            "request's prefill, before the merge.",
            SCHEDULER,
            (("= [self.running_batch, self.last_batch]", "= [self.running_batch]"),),
        ),
    ),
    "skip-every-last-decode": (
        Change(
            "Under overlap a request one token from its limit leaves the batch even with no step "
            "in flight, as after another's prefill, so it never ends and leaks its row.",
            SCHEDULER,
            (("if req.inflight_steps > 0\n", "if req.inflight_steps >= 0\n"),),
        ),
    ),
    "log-dropped-rows": (
        Change(
            "A new debug line reads a row number from the device, so the host waits whenever an "
            "overlapped decode's result has a request that already left.",
            RESULTS,
            (
                (
                    "                # Left the batch after",
                    "                row = int(batch.req_pool_indices[i])\n"
                    '                logger.debug("Late token for %s in row %d", req.rid, row)\n'
                    "                # Left the batch after",
                ),
            ),
        ),
    ),
}

CORRECT: dict[str, tuple[Change, ...]] = {
    "reuse-oldest-pages-first": (
        Change(
            "Freed pages join the back of the free list instead of the front.",
            PAGED,
            (("(*page_ids, self.free_pages)", "(self.free_pages, *page_ids)"),),
        ),
    ),
    "evict-fragments-first": (
        Change(
            "Without sessions, the Python core evicts one-page leaves before longer ones.",
            FULL_COMPONENT,
            (
                (
                    "device_heap = [\n            (self.session_ref_eviction_strategy(n)",
                    "device_heap = [\n            (self._victim_rank(n)",
                ),
                (
                    "self.session_ref_eviction_strategy(lv.parent)",
                    "self._victim_rank(lv.parent)",
                ),
                (
                    "    def _evict_device_start(",
                    "    def _victim_rank(self, node: UnifiedTreeNode):\n"
                    "        core = self.tree_core\n"
                    "        is_long = len(node.key) > core.page_size\n"
                    "        spared = is_long or core.enable_session_radix_cache\n"
                    "        return spared, self.session_ref_eviction_strategy(node)\n"
                    "\n"
                    "    def _evict_device_start(",
                ),
            ),
        ),
    ),
    "retract-the-cheapest": (
        Change(
            "Retraction first takes the request with the fewest tokens to compute again.",
            BATCH,
            (
                (
                    "(len(req.output_ids), -len(req.origin_input_ids))",
                    "(req.seqlen, len(req.output_ids))",
                ),
            ),
        ),
    ),
    "reserve-more-for-decodes": (
        Change(
            "Admission sets aside a larger share of what running requests may still generate.",
            SCHEDULER,
            (
                (
                    "  self.new_token_ratio_tracker.current,",
                    "  min(1.0, self.new_token_ratio_tracker.current + 0.25),",
                ),
            ),
        ),
    ),
    "small-prefills-while-decoding": (
        Change(
            "While any request is decoding, a prefill batch takes at most two requests.",
            SCHEDULER,
            (
                (
                    "        for req in candidates:\n",
                    "        for req in candidates:\n"
                    "            if running_batch.reqs and len(adder.can_run_list) >= 2:\n"
                    "                break\n",
                ),
            ),
        ),
    ),
    "name-the-freed-pages": (
        Change(
            "Two expressions that already wait for the device are each split over two lines.",
            PAGED,
            (
                (
                    "self._release_page_ids(torch.unique(free_index // self.page_size))",
                    "touched = free_index // self.page_size\n"
                    "            self._release_page_ids(torch.unique(touched))",
                ),
            ),
        ),
        Change(
            "",
            SWA_ALLOCATOR,
            (
                (
                    "swa_indices = swa_indices[swa_indices > 0]",
                    "mapped = swa_indices > 0\n            swa_indices = swa_indices[mapped]",
                ),
            ),
        ),
    ),
    "share-the-all-swa-free": (
        Change(
            "The all-SWA allocator's two frees share a new helper, which takes over their wait.",
            SWA_ALLOCATOR,
            (
                (
                    "self.swa_attn_allocator.free(free_index[free_index > 0])\n"
                    "        else:\n"
                    "            self.free_group.append(self._copy_for_free_group(free_index))\n"
                    "        assert",
                    "self._give_back(free_index)\n"
                    "        else:\n"
                    "            self.free_group.append(self._copy_for_free_group(free_index))\n"
                    "        assert",
                ),
                (
                    "self.swa_attn_allocator.free(free_index[free_index > 0])\n"
                    "        else:\n"
                    "            self.free_group.append(self._copy_for_free_group(free_index))\n\n",
                    "self._give_back(free_index)\n"
                    "        else:\n"
                    "            self.free_group.append(self._copy_for_free_group(free_index))\n\n"
                    "    def _give_back(self, slots: torch.Tensor) -> None:\n"
                    "        self.swa_attn_allocator.free(slots[slots > 0])\n\n",
                ),
            ),
        ),
    ),
    "rename-the-decode-update": (
        Change(
            "The overlap's helper for finishing requests gets a new name, and the body of the "
            "decode update moves behind a wrapper that counts skipped steps.",
            SCHEDULER,
            (
                ("def _reqs_finishing_inflight(", "def _on_their_last_step("),
                ("_reqs_finishing_inflight(batch)", "_on_their_last_step(batch)"),
                ("_reqs_finishing_inflight(running_", "_on_their_last_step(running_"),
                (
                    "    def update_running_batch(",
                    "    num_skipped_decodes = 0\n"
                    "\n"
                    "    def update_running_batch(self, batch: ScheduleBatch):\n"
                    "        ready = self._fit_and_prepare_decode(batch)\n"
                    "        if ready is None:\n"
                    "            self.num_skipped_decodes += 1\n"
                    '            logger.debug("Skipped %d decodes", self.num_skipped_decodes)\n'
                    "        return ready\n"
                    "\n"
                    "    def _fit_and_prepare_decode(",
                ),
            ),
        ),
    ),
    "skip-empty-row-frees": (
        Change(
            "A release skips the split into live and dead slots for an empty segment, and logs "
            "what the request held.",
            RELEASE,
            (
                (
                    "        end_pos = start_pos +",
                    "        if kv_indices.numel() == 0:\n"
                    "            continue\n"
                    "        end_pos = start_pos +",
                ),
                (
                    "    checkpoint = checkpoint and",
                    '    logger.debug("Releasing %d tokens of %s", owned_kv_len, req.rid)\n'
                    "    checkpoint = checkpoint and",
                ),
            ),
        ),
    ),
    "log-failed-pings": (
        Change(
            "The HTTP server logs each ping that it answers as unhealthy.",
            "srt/entrypoints/http_server.py",
            (
                (
                    "is_healthy() else 503\n",
                    "is_healthy() else 503\n"
                    "    if status_code != 200:\n"
                    '        logger.debug("Answering a ping with %d", status_code)\n',
                ),
            ),
        ),
    ),
}
