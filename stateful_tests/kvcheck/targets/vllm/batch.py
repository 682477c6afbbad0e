"""The worker's own record of each request, which it builds only from what the scheduler sends.

It follows `finish_requests`, `add_requests` and `update_requests` of `GPUModelRunner` in
`v1/worker/gpu/model_runner.py`. For a request that is resumed among the cached ones, it follows
`_update_states` of the older runner, `v1/worker/gpu_model_runner.py`.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RequestState:
    tokens: list[int]  # Its prompt, and all that has been sampled.
    prompt_length: int
    # The worker is never told of blocks freed behind a window, so their ids stay here.
    tables: list[list[int]]
    position: int  # Its own count of computed tokens, from which rejected drafts are left out.
    scheduled_position: int  # The scheduler's, which takes the drafts in flight for accepted.
    drafts: list[int] = field(default_factory=list)
    sampled: int = 1  # Tokens, in its latest step.
    state_column: int | None = None  # Of its Mamba state, once it has run.
    has_run: bool = False
    is_preempted: bool = False


class Batch(dict[str, RequestState]):
    def take_changes(self, step: Any) -> None:
        """`step` is a `SchedulerOutput`."""
        for name in step.finished_req_ids:
            self.pop(name, None)
        for name in self.keys() & (step.preempted_req_ids or ()):
            self[name].is_preempted = True
        for new in step.scheduled_new_reqs:
            tokens = getattr(new, "prefill_token_ids", None) or new.prompt_token_ids
            length, tables = len(new.prompt_token_ids), new.block_ids
            self._install(new.req_id, tokens, length, tables, new.num_computed_tokens)
        cached = step.scheduled_cached_reqs
        columns = cached.new_block_ids, cached.num_computed_tokens, cached.num_output_tokens
        for name, blocks, computed, outputs in zip(cached.req_ids, *columns, strict=False):
            if (request := self.get(name)) is None:
                continue
            if name in getattr(cached, "resumed_req_ids", ()):
                length = request.prompt_length
                tokens = cached.all_token_ids.get(name) or request.tokens[: length + outputs]
                self._install(name, tokens, length, blocks, computed)
                continue
            request.scheduled_position = computed
            for table, more in zip(request.tables, blocks or (), strict=False):
                table += more

    def _install(self, name: str, tokens: Any, length: int, tables: Any, computed: int) -> None:
        self[name] = RequestState(list(tokens), length, list(map(list, tables)), computed, computed)
