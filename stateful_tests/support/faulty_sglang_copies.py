"""Edits to how SGLang 1.0.1 copies KV, written without sight of the checker's random generator.

PLANTED has new faults by part, and old public bugs under "put-back".
"""

from checkout import Change

_SCHEDULER = "srt/managers/scheduler.py"
_CONTROLLER = "srt/managers/cache_controller.py"
_RETIRER = "srt/managers/scheduler_components/request_retirer.py"
_TREE = "srt/mem_cache/unified_radix_cache.py"
_DECODE = "srt/disaggregation/decode.py"
_OFFLOAD = "srt/disaggregation/decode_kvcache_offload_manager.py"

PLANTED: dict[str, dict[str, Change]] = {
    "host": {
        "short-prefetch-cached-whole": Change(
            "A prefetch caches all that the storage said it had, so one that stops early or "
            "fails puts host pages in the tree that nothing wrote.",
            _TREE,
            (
                (
                    "completed_tokens\n        hash_value =",
                    "storage_hit_count\n        hash_value =",
                ),
            ),
        ),
        "orphan-backup-keeps-lock": Change(
            "A queued backup that is dropped because its parent found no room on the host keeps "
            "its lock, so its device pages can never be evicted.",
            _TREE,
            (("node_id, set()):", "node_id, set()):\n                continue"),),
        ),
        "roomless-prefetch-stays-open": Change(
            "A storage hit that finds no room on the host is not revoked, so under "
            "`wait_complete` its request waits for ever.",
            _TREE,
            (
                (
                    "if host_indices is None:\n                self._fin",
                    "if host_indices is None:\n                return True\n"
                    "                self._fin",
                ),
            ),
        ),
    },
    "transfer": {
        "abort-frees-under-sender": Change(
            "Only a transfer that fails by itself keeps its pages until the sender stops, so an "
            "aborted one frees pages that are still being written.",
            _DECODE,
            (
                (
                    "deferred_release_enabled\n                    and",
                    "deferred_release_enabled\n"
                    "                    and not decode_req.kv_receiver.abort_notified\n"
                    "                    and",
                ),
            ),
        ),
        "failed-transfer-is-cached": Change(
            "The prompt of a failed transfer goes into the radix cache, so a later request with "
            "that prefix reads KV that never arrived.",
            _DECODE,
            (
                (
                    "False)\n        self.metadata_buffers",
                    "True)\n        self.metadata_buffers",
                ),
            ),
        ),
        "aborted-retraction-keeps-backup": Change(
            "Only a request that holds device KV has its backup discarded, so one that is "
            "aborted while retracted never returns its host pages.",
            _RETIRER,
            (
                (
                    "discard_kv_cache_backup(",
                    "if req.kv.holds_kv:\n            discard_kv_cache_backup(",
                ),
            ),
        ),
    },
    "streams": {
        "backup-overtakes-forward": Change(
            "A backup waits for the schedule stream in place of the forward stream, so under "
            "overlap it can copy a slot that the step in flight has yet to write.",
            _CONTROLLER,
            (("self.write_fence_stream\n", "device_module.current_stream()\n"),),
        ),
        "load-overtakes-forward": Change(
            "The wait that should hold back a load is put on the backup stream, so a finished "
            "request's last step can write over a page that has just been loaded.",
            _CONTROLLER,
            (("host_to_device_stream.wait", "device_to_host_stream.wait"),),
        ),
        "forward-overtakes-write-back": Change(
            "The forward stream does not wait for a write-back, so under overlap a prefill "
            "writes the evicted pages before they have been copied to the host.",
            _TREE,
            (("cc.write_fence_stream.wait_event(ack.finish_event)", "pass"),),
        ),
    },
    "put-back": {
        "offload-keeps-tree-lock": Change(
            "A decode server's offload frees a finished request's row without releasing its lock "
            "on the radix cache (#25836).",
            _OFFLOAD,
            (("# No checkpoint:", "req.lock = None\n        # No checkpoint:"),),
        ),
        "preallocation-blocks-on-lengths": Change(
            "With pages of more than one token, preallocation uploads its lengths by blocking "
            "copies (#38955).",
            _DECODE,
            (
                (
                    "async_h2d([-1], dtype=torch.int64, device=device)\n    )\n    if",
                    "torch.tensor([-1], dtype=torch.int64, device=device)\n    )\n    if",
                ),
                ("None,\n        prefix_lens=async_h2d", "None,\n        prefix_lens=torch.tensor"),
                ("),\n        seq_lens=async_h2d", "),\n        seq_lens=torch.tensor"),
            ),
        ),
        "row-reused-under-forward": Change(
            "Under overlap the schedule stream does not wait for a forward's reads, so a finished "
            "request's row is given to a new one while its last step still reads it (#18803).",
            _SCHEDULER,
            (("self._apply_war_barrier()", "pass"),),
        ),
    },
}
