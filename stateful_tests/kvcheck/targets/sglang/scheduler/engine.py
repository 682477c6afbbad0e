"""Turns clients' commands into SGLang's messages, and its batches and outputs into the oracle's."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvcheck.layers.allocator.engine import AllocatorEngine, on_host
from kvcheck.layers.scheduler.engine import SchedulerEngine
from kvcheck.protocol.scheduler import Outside, Request, Terms
from kvcheck.sync import kernel_launch
from kvcheck.targets.loading.clock import Clock
from kvcheck.targets.loading.stepped_loop import SteppedLoop
from kvcheck.targets.sglang.allocators import free_pages
from kvcheck.targets.sglang.blame import blamed
from kvcheck.targets.sglang.cache import catalog, trees
from kvcheck.targets.sglang.cache.server_setup import core_of
from kvcheck.targets.sglang.scheduler import messages
from kvcheck.targets.sglang.scheduler.modules import Modules
from kvcheck.targets.sglang.scheduler.results import step_result
from kvcheck.targets.sglang.scheduler.start_up import Hooks, start_up
from kvoracle import Geometry
from kvoracle.scheduler.commands import PauseMode
from kvoracle.scheduler.groups import FullAttention, Pool, SlidingWindow
from kvoracle.scheduler.observed import Cached, Ending, Row, Slots, Snapshot

_ITERATION_SECONDS = 0.05
_LIMITS = {"max_queued_requests", "req_waiting_timeout", "req_running_timeout"}
_clock = Clock()


class SGLangScheduler(SchedulerEngine):
    terms = Terms(extras=True, empty_answers=True)

    def __init__(
        self, modules: Modules, geometry: Geometry, options: Mapping[str, str], undo: ExitStack
    ) -> None:
        self._modules, self._geometry = modules, geometry
        self._limits = options.keys() & _LIMITS
        self._inbox: list[Any] = []
        self._outside: Outside
        self._reqs: dict[str, Any] = {}  # SGLang's record of each request that may hold a row.
        _clock.restart("sglang")
        self._loop = SteppedLoop(lambda: self.scheduler.run_event_loop())
        hooks = Hooks(self._loop.wait_for_input, self._take_output, self._forward)
        self.scheduler = start_up(modules, geometry, options, hooks, undo)
        _clock.restart("sglang")  # For the modules that start-up has imported.
        undo.callback(self._loop.close)
        blamed(self._loop.start)()

        self.loop_name = "event_loop_overlap" if geometry.overlap else "event_loop_normal"
        self._allocator = self.scheduler.token_to_kv_pool_allocator
        self.allocator = AllocatorEngine(self._allocator, free_pages)
        self._row_pool = Pool("row", self.scheduler.req_to_token_pool.size, 1)
        self.groups = [FullAttention(Pool("full", geometry.pages, geometry.page_size))]
        if geometry.hybrid:  # SGLang's window leaves out the query's own key.
            pool = Pool("SWA", geometry.swa_pages, geometry.page_size)
            self.groups = [*self.groups, SlidingWindow(pool, keys=geometry.window + 1)]

    def submit(self, request: Request) -> None:
        self._inbox.append(partial(messages.generate, self._modules, request, self._geometry))

    def abort(self, name: str | None) -> None:
        which = {"abort_all": True} if name is None else {"rid": messages.rid_of(name)}
        self._inbox.append(partial(self._modules.messages.AbortReq, **which))

    def flush(self) -> None:
        self._inbox.append(self._modules.messages.FlushCacheReqInput)

    def pause(self, mode: PauseMode) -> None:
        self._inbox.append(partial(self._modules.messages.PauseGenerationReqInput, mode=mode.value))

    def resume(self) -> None:
        message = self._modules.messages.ContinueGenerationReqInput
        self._inbox.append(partial(message, torch_empty_cache=False))

    @blamed
    def step(self, outside: Outside) -> None:
        self._outside, inbox, self._inbox = outside, self._inbox, []
        _clock.sleep(_ITERATION_SECONDS)
        self._loop.iterate([make() for make in inbox])

    def snapshot(self) -> Snapshot:
        scheduler, allocator = self.scheduler, self._allocator
        sides = [allocator]
        if self._geometry.hybrid:
            sides = [allocator.full_attn_allocator, allocator.swa_attn_allocator]
        free = {
            group.pool: free_pages(side) for group, side in zip(self.groups, sides, strict=True)
        }
        free[self._row_pool] = scheduler.req_to_token_pool.free_slots
        self._reqs = {n: r for n, r in self._reqs.items() if r.kv.req_pool_idx is not None}
        rows = self._read_table()
        running = {
            name: self._in_each_group(rows[req.kv.req_pool_idx, : req.seqlen + 1])
            for name, req in self._reqs.items()
            if not req.finished()
        }
        queues = (vars(scheduler).get(name, ()) for name in ("inflight_steps", "result_queue"))
        return Snapshot(free, running, sum(map(len, queues)))

    def cached(self) -> Mapping[Pool, Cached]:
        tree, geometry, size = self.scheduler.tree_cache, self._geometry, self._geometry.page_size
        if tree.disable:
            return {}
        self._read_table()
        if core_of(tree) == catalog.RUST:
            pages = trees.rust_pages(tree.tree_core, geometry, trees.no_keys(geometry))
        else:
            pages = trees.python_pages(tree, geometry)
        full: tuple[list[int], list[int]] = [], []
        swa: tuple[list[int], list[int]] = [], []
        for page in pages:
            full[page.full_locked].append(page.slots[0] // size)
            if page.live and geometry.hybrid:
                peers = page.peers or self._in_each_group(np.array(page.slots[:1]))[1]
                swa[page.swa_locked].append(int(peers[0]) // size)
        sizes = trees.sizes(tree, geometry.variant)
        sides = Cached(*full, sizes["full_evictable"]), Cached(*swa, sizes.get("swa_evictable"))
        return {group.pool: side for group, side in zip(self.groups, sides, strict=False)}

    def schedules(self, frame: FrameType) -> bool:
        return str(frame.f_globals.get("__name__")).startswith("sglang.srt.managers.")

    def _read_table(self) -> NDArray[Any]:
        """Each request's row. It reads the mapping too, for `_in_each_group`."""
        if self._geometry.hybrid:
            self._mapping = on_host(self._allocator.full_to_swa_index_mapping)
        return on_host(self.scheduler.req_to_token_pool.req_to_token)

    def _forward(self, batch: Any) -> Any:
        with kernel_launch():
            tokens = [token for [token] in self._outside.forward(list(self._rows_of(batch)))]
        return step_result(self._modules, batch, tokens, self._geometry.overlap)

    def _rows_of(self, batch: Any) -> Iterator[Row]:
        """As `ForwardBatch.init_new` reads a batch. What does not add up is the oracle's to say."""
        stops, indices, tokens = (
            _numbers(each).tolist()
            for each in (batch.seq_lens, batch.req_pool_indices, batch.input_ids)
        )
        starts, counts = [stop - 1 for stop in stops], [1] * len(stops)
        if not batch.forward_mode.is_decode():
            starts, counts = list(batch.prefix_lens), list(batch.extend_lens)
        host_stops = stops if batch.seq_lens_cpu is None else batch.seq_lens_cpu.tolist()
        columns = starts, stops, counts, host_stops, indices
        if any(len(column) != len(batch.reqs) for column in columns):
            yield from (Row(messages.name_of(req.rid), 0, 0, (), (), ()) for req in batch.reqs)
            return
        table, first = self._read_table(), 0
        writes = self._in_each_group(_numbers(batch.out_cache_loc))
        for req, start, stop, count, host_stop, index in zip(batch.reqs, *columns, strict=True):
            self._reqs[name := messages.name_of(req.rid)] = req
            own = slice(first, None if req is batch.reqs[-1] else first + count)
            first += count
            yield Row(
                name,
                start,
                stop,
                tokens[own],
                tuple(slots[own] for slots in writes),
                self._in_each_group(table[index if 0 <= index < len(table) else 0, :stop]),
                (host_stop,),
                is_ending=req.to_finish is not None or req.finished(),
            )

    def _in_each_group(self, slots: NDArray[Any]) -> Slots:
        """A slot outside the mapping has no peer, as its last entry says."""
        if not self._geometry.hybrid:
            return (slots,)
        return slots, self._mapping.take(slots, mode="clip")

    def _take_output(self, message: Any, *answered: object, **options: object) -> None:
        if isinstance(message, self._modules.messages.FlushCacheReqOutput) and message.success:
            self._outside.flushed()
        for output in messages.outputs_in(self._modules, message):
            self._outside.receive(output._replace(ending=self._true_ending(output.ending)))

    def _true_ending(self, ending: Ending | None) -> Ending | None:
        """SGLang words a timeout in mid-prompt as an abort, and some lack of room as a 503."""
        if ending is Ending.ABORTED and "req_running_timeout" in self._limits:
            return Ending.SHED
        return Ending.NO_ROOM if ending is Ending.SHED and not self._limits else ending


def _numbers(tensor: torch.Tensor | None) -> NDArray[Any]:
    return np.zeros(0, np.int64) if tensor is None else on_host(tensor)
