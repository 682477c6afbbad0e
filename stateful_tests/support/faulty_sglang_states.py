"""Edits to SGLang 1.0.1's Mamba, session and EAGLE code, written without sight of the checker.

PLANTED holds new faults by the feature that they need, and an old public bug under "put-back".
"""

from checkout import Change

_SCHEDULER = "srt/managers/scheduler.py"
_BATCH = "srt/managers/schedule_batch.py"

PLANTED: dict[str, dict[str, Change]] = {
    "mamba": {
        "duplicate-checkpoint-leaks": Change(
            "A prefill's checkpoint is not freed when the tree already has a state there, so two "
            "prompts in one batch that leave a cached one at the same point leak a state slot.",
            "srt/mem_cache/unified_cache/components/mamba.py",
            (("is None or insert_result.mamba_exist", "is None"),),
        ),
        "prefill-skips-ping-pong-swap": Change(
            "A prefill does not swap the ping-pong slots, so under overlap a first decode that "
            "lands on a track boundary overwrites the prompt's checkpoint before it is cached.",
            _BATCH,
            (("_lazy\n                    else self.", "\n                    else self."),),
        ),
        "mixed-undo-frees-kept-slot": Change(
            "With lazy buffers, a decode row that joins a mixed batch at a track boundary gives "
            "back the slot that holds its checkpoint, not the spare one.",
            _BATCH,
            (("positions=(next_idx,)", "positions=(1 - next_idx,)"),),
        ),
    },
    "streaming": {
        "aborted-turn-keeps-lock": Change(
            "A turn that is aborted as it runs drops the session's tree lock without releasing "
            "it, so the first prompt's cached pages stay locked.",
            "srt/session/streaming_session.py",
            (
                (
                    "req.lock, slot.lock = slot.lock, None\n            req.",
                    "slot.lock = None\n            req.",
                ),
            ),
        ),
        "queued-abort-leaves-session-busy": Change(
            "A turn that is aborted in the queue still counts as under way, so its session "
            "refuses later turns and its close waits for ever.",
            "srt/managers/scheduler_components/request_retirer.py",
            (("req.session.abort_req()", "pass"),),
        ),
        "refused-turn-frees-session-state": Change(
            "A later turn that admission refuses gives back its session's Mamba state slot, so "
            "it resumes from an empty state.",
            _SCHEDULER,
            (("holds_mamba and req.session is None", "holds_mamba"),),
        ),
    },
    "speculation": {
        "draft-reserve-one-short": Change(
            "A decode reserves one slot too few, so under overlap the step after a fully "
            "accepted one can write its last draft past the request's pages.",
            "srt/mem_cache/allocation_sizing.py",
            (("2 * write_len", "2 * write_len - 1"),),
        ),
        "bigram-match-one-long": Change(
            "The Python core counts matching tokens as matching bigrams, so a prompt that parts "
            "from a cached one at a page's end reuses draft KV made for another next token.",
            "srt/mem_cache/radix_cache.py",
            (("matched_tokens - 1", "matched_tokens"),),
        ),
        "drafts-past-the-stop-leak": Change(
            "A release frees spare slots only from the committed length on, so pages of drafts "
            "that were accepted past the answer's end are never returned.",
            "srt/mem_cache/common.py",
            (("req, owned_kv_len,", "req, req.kv.kv_committed_len,"),),
        ),
    },
    "put-back": {
        "refused-match-keeps-state-slot": Change(
            "A prefix match takes a Mamba state slot, which the request keeps when admission "
            "refuses it (#16067).",
            _SCHEDULER,
            (("added:\n                    self._drop_unadmitted_match(req)", "added:"),),
        ),
    },
}
