"""Turns each `SchedulerOutput` into the oracle's forward step, and its answers into vLLM's.

It follows `execute_model` and `sample_tokens` of `GPUModelRunner`: blocks are zeroed and copied,
the model runs, and then the drafter. Running each step at once equals one ordered stream.
"""

from typing import Any

from kvcheck.protocol.scheduler import Drafting, Outside, Row
from kvcheck.targets.vllm.batch import Batch, RequestState
from kvcheck.targets.vllm.layout import Layout
from kvcheck.targets.vllm.mamba import Mamba

_NO_DRAFT = 0  # For a draft that the scheduler has counted on and the drafter has not made.


class Runner:
    def __init__(self, layout: Layout, config: Any) -> None:
        self.batch = Batch()
        self._layout, self._context = layout, config.model_config.max_model_len
        self._is_async = config.scheduler_config.async_scheduling
        self._looks_ahead = layout.drafts > 0 and config.speculative_config.method == "eagle"
        cache = config.cache_config
        mode = (
            getattr(cache, "mamba_cache_mode", "align") if cache.enable_prefix_caching else "none"
        )
        self.mamba = Mamba(layout, mode) if layout.mamba else None

    def run(self, outside: Outside, step: Any, steps_in_flight: int) -> dict[str, list[int]]:
        """Gives the tokens that are sampled for each request of the step."""
        self.batch.take_changes(step)
        self._prepare_blocks(outside, step)
        counts = step.num_scheduled_tokens
        if strangers := [n for n in counts if n not in self.batch or self.batch[n].is_preempted]:
            outside.forward([Row(name, 0, 0, (), (), ()) for name in strangers])
            return {name: [] for name in counts}
        requests = [self.batch[name] for name in counts]
        if self.mamba:
            stops = [(r, r.position + n) for r, n in zip(requests, counts.values(), strict=True)]
            self.mamba.before(outside, stops)
        rows = [self._row(step, name, steps_in_flight) for name in counts]
        sampled = {}
        for row, request, tokens in zip(rows, requests, outside.forward(rows), strict=True):
            request.position = row.stop - row.drafts + len(tokens) - 1
            # A step samples only if it reaches the last known token.
            sampled[row.request] = tokens if row.stop - row.drafts >= len(request.tokens) else []
            request.tokens += sampled[row.request]
            request.has_run = True
            request.sampled = len(sampled[row.request]) or 1
        if self.mamba:
            self.mamba.after(outside, requests)
        if self._layout.drafts and rows:
            self._draft(outside, rows, sampled, getattr(step, "skip_drafts", False))
        return sampled

    def _prepare_blocks(self, outside: Outside, step: Any) -> None:
        pool, whole = self._layout.pool, self._layout.whole
        if blocks := getattr(step, "new_block_ids_to_zero", None):
            outside.clear(pool, whole(blocks))
        if copies := getattr(step, "kv_cache_block_copies", None):
            sources = [copy.src_block_id for copy in copies]
            outside.copy(pool, whole(sources), whole([copy.dst_block_id for copy in copies]))

    def _row(self, step: Any, name: str, steps_in_flight: int) -> Row:
        """As `prepare_inputs`, and `compute_slot_mappings` of `BlockTables`."""
        request, layout = self.batch[name], self._layout
        start = request.position
        stop = start + step.num_scheduled_tokens[name]
        drafts = _drafts_in(step.scheduled_spec_decode_tokens.get(name, ()), request)
        other_stops = []
        if drafts:  # They can only follow the last known token.
            other_stops.append(len(request.tokens) + len(drafts))
        if (
            not 0
            <= (ahead := request.scheduled_position - start)
            <= layout.drafts * steps_in_flight
        ):
            other_stops.append(stop + ahead)
        tables = layout.slots(layout.attention, request.tables)
        checkpoints = getattr(step, "mamba_prefill_checkpoints", None) or {}
        states = (
            self.mamba.uses(name, request, stop, len(drafts), checkpoints) if self.mamba else ()
        )
        return Row(
            name,
            start,
            stop,
            request.tokens[start : stop - len(drafts)] + drafts,
            tuple([table[start:stop] for table in tables]),
            tables,
            tuple(other_stops),
            is_admitted=not request.has_run,
            drafts=len(drafts),
            states=states,
        )

    def _draft(
        self, outside: Outside, rows: list[Row], sampled: dict[str, list[int]], skips: bool
    ) -> None:
        """As `propose` of the EAGLE speculator, which writes a slot for each draft but the last."""
        layout, passes = self._layout, []
        for row in rows:
            request = self.batch[row.request]
            count = 0 if skips or not sampled[row.request] else layout.drafts
            if not self._looks_ahead and not self._is_async and request.tokens[-1] % 3 == 0:
                count = min(count, request.position % layout.drafts)  # ngram may find fewer.
            ahead = request.position + (0 if skips else layout.drafts - 1)
            stop = min(max(row.stop, ahead), self._context)
            tables = layout.slots(layout.draft_layers, request.tables)
            passes.append(Drafting(row.request, count, stop, tables))
        for each, drafts in zip(passes, outside.draft(passes), strict=True):
            self.batch[each.request].drafts = drafts


def _drafts_in(scheduled: list[int], request: RequestState) -> list[int]:
    """The scheduler sends -1 for those that it has not seen, and the worker fills in its own."""
    if not scheduled or scheduled[0] >= 0:
        return list(scheduled)
    return (request.drafts + [_NO_DRAFT] * len(scheduled))[: len(scheduled)]
