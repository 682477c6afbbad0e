"""Turns clients' commands into SGLang's messages, and its batches and outputs into the oracle's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvcheck.layers.allocator.engine import AllocatorEngine, on_host
from kvcheck.layers.scheduler.engine import NotePages, SchedulerEngine
from kvcheck.protocol.scheduler import Arrival, Output, Outside, Request, Terms
from kvcheck.sync import kernel_launch
from kvcheck.sync.emulated import pinned, streams
from kvcheck.targets.loading.clock import Clock
from kvcheck.targets.loading.stepped_loop import SteppedLoop
from kvcheck.targets.sglang.allocators import free_pages
from kvcheck.targets.sglang.blame import blamed
from kvcheck.targets.sglang.cache import catalog, trees
from kvcheck.targets.sglang.cache.server_setup import core_of
from kvcheck.targets.sglang.scheduler import messages, sender
from kvcheck.targets.sglang.scheduler.device import Device
from kvcheck.targets.sglang.scheduler.host_tier import HostTier
from kvcheck.targets.sglang.scheduler.mamba import StateSlots
from kvcheck.targets.sglang.scheduler.modules import Modules
from kvcheck.targets.sglang.scheduler.results import step_result
from kvcheck.targets.sglang.scheduler.sender import Sender
from kvcheck.targets.sglang.scheduler.start_up import Hooks, start_up
from kvcheck.targets.sglang.scheduler.storage import Storage
from kvoracle import Geometry
from kvoracle.scheduler.commands import PauseMode, Turn
from kvoracle.scheduler.groups import DraftLayer, FullAttention, Pool, Recurrent, SlidingWindow
from kvoracle.scheduler.observed import Cached, Drafting, Ending, Row, Slots, Snapshot

_ITERATION_SECONDS = 0.05
_REAPING_SECONDS = 0.25  # SGLang looks for closed sessions only once a second.
_LIMITS = {"max_queued_requests", "req_waiting_timeout", "req_running_timeout"}
_clock = Clock()


class SGLangScheduler(SchedulerEngine):
    def __init__(
        self, modules: Modules, geometry: Geometry, options: Mapping[str, str], undo: ExitStack
    ) -> None:
        self._modules, self._geometry = modules, geometry
        self.terms = Terms(
            extras=not (geometry.speculation or geometry.transfer), empty_answers=True
        )
        self._sessions: set[str] = set()
        self._drafts: dict[str, list[int]] = {}  # For each request's next step.
        self._limits = options.keys() & _LIMITS
        self._inbox: list[Any] = []
        self._outside: Outside
        # SGLang's record of each request that has run, and how often it had been retracted by then.
        self._reqs: dict[str, tuple[Any, int]] = {}
        _clock.restart("sglang")
        self._loop = SteppedLoop(lambda: self.scheduler.run_event_loop())
        hooks = Hooks(self._loop.wait_for_input, self._take_output, self._forward, self._verify)
        writes_back = options.get("hicache_write_policy") == catalog.WRITE_BACK
        self._device = device = Device(lambda: self._outside, writes_back, geometry.transfer)
        self._storage, self._sender = Storage(device), Sender(device, _clock.monotonic)
        self._stored: Arrival | None = None  # Of a `catch_up` for the next iteration.
        has_host = geometry.host_pages or geometry.transfer
        self._host = HostTier(modules, geometry, device) if has_host else None
        with self._host.supplied() if self._host else nullcontext():
            self.scheduler = start_up(modules, geometry, options, hooks, undo)
        self._sender.scheduler = self.scheduler
        _clock.restart("sglang")  # For the modules that start-up has imported.
        undo.callback(self._loop.close)
        blamed(self._loop.start)()
        self._is_emulated = isinstance(self.scheduler.schedule_stream, streams.Stream)
        if self._is_emulated:
            self.scheduler.schedule_stream.is_eager = True

        self.loop_name = "event_loop_overlap" if geometry.overlap else "event_loop_normal"
        self.loop_name += "_disagg_decode" if geometry.transfer else ""
        self._allocator = self.scheduler.token_to_kv_pool_allocator
        self.allocator = AllocatorEngine(self._allocator, free_pages)
        rows = self.scheduler.req_to_token_pool  # A decode server has more, for those that wait.
        self._row_pool = Pool("row", rows.size + vars(rows).get("pre_alloc_size", 0), 1)
        self.groups = [FullAttention(Pool("full", geometry.pages, geometry.page_size))]
        if geometry.hybrid:  # SGLang's window leaves out the query's own key.
            pool = Pool("SWA", geometry.swa_pages, geometry.page_size)
            self.groups = [*self.groups, SlidingWindow(pool, keys=geometry.window + 1)]
        self._attention = list(self.groups)
        self._states = self._draft_pool = None
        if geometry.mamba:
            self._states = StateSlots(modules, self.scheduler, lambda: self._outside)
            self.groups = [*self.groups, Recurrent(self._states.pool)]
        # A recurrent model's tree and a session both keep a last slot whose next token may change.
        # The host's and the sender's copies of the draft's KV are left out.
        elif geometry.speculation and not (geometry.streaming or has_host):
            self._draft_pool = self.groups[0].pool._replace(label="draft")
            self.groups = [*self.groups, DraftLayer(self._draft_pool)]
        device.pools = {group.pool.label: group.pool for group in self.groups}
        if self._host:
            self._host.attach(self.scheduler)

    def offers(self, method: str) -> bool:
        return super().offers(method) and (method != "catch_up" or self._host is not None)

    def submit(self, request: Request) -> None:
        if isinstance(turn := request.options, Turn) and turn.session not in self._sessions:
            self._sessions.add(turn.session)
            opening = self._modules.messages.OpenSessionReqInput
            given = {"session_id": turn.session, "capacity_of_str_len": self._geometry.row_length}
            self._inbox.append(partial(opening, streaming=True, **given))
        far_end: dict[str, object] = {}
        if self._geometry.transfer:
            far_end = {"bootstrap_host": sender.HOST, "bootstrap_port": sender.PORT}
            far_end["bootstrap_room"] = self._sender.room_for(request.name)
        self._inbox.append(
            partial(messages.generate, self._modules, request, self._geometry, **far_end)
        )

    def land(self, name: str, arrives: Arrival) -> None:
        self._sender.arrivals[name] = arrives

    def catch_up(self, stored: Arrival) -> None:
        self._stored = stored

    def abort(self, name: str | None) -> None:
        which = {"abort_all": True} if name is None else {"rid": messages.rid_of(name)}
        self._inbox.append(partial(self._modules.messages.AbortReq, **which))

    def close(self, session: str) -> None:
        self._inbox.append(partial(self._modules.messages.CloseSessionReqInput, session_id=session))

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
        _clock.sleep(_REAPING_SECONDS if self._is_closing() else _ITERATION_SECONDS)
        self._device.tick()
        self._storage.tick()
        self._sender.tick()
        if self._stored is not None:
            streams.complete_all()
            self._storage.work(self._stored)
            self._stored = None
        self._loop.iterate([make() for make in inbox])

    def snapshot(self) -> Snapshot:
        scheduler, allocator = self.scheduler, self._allocator
        sides = [allocator]
        if self._geometry.hybrid:
            sides = [allocator.full_attn_allocator, allocator.swa_attn_allocator]
        free = {g.pool: free_pages(side) for g, side in zip(self._attention, sides, strict=True)}
        if self._states:
            free[self._states.pool] = self._states.free()
        if self._draft_pool:  # It has the full pool's slots.
            free[self._draft_pool] = free[self.groups[0].pool]
        free[self._row_pool] = scheduler.req_to_token_pool.free_slots
        free |= self._host.free() if self._host else {}
        self._reqs = {
            name: (req, retractions)
            for name, (req, retractions) in self._reqs.items()
            if req.kv.req_pool_idx is not None and req.retraction_count == retractions
        }
        rows = self._read_table()
        running = {
            name: self._in_each_group(rows[req.kv.req_pool_idx, : req.seqlen + 1])
            for name, (req, _) in self._reqs.items()
            if not req.finished()
        }
        queues = (vars(scheduler).get(name, ()) for name in ("inflight_steps", "result_queue"))
        return Snapshot(
            free,
            running,
            sum(map(len, queues)),
            has_work=self._is_closing() or self._holds_a_failed_transfer(),
            is_copying=self._device.is_copying or self._storage.is_busy,
            queued_states=self._states.of_queued() if self._states else {},
        )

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
        cached = {group.pool: side for group, side in zip(self._attention, sides, strict=False)}
        cached |= self._host.cached() if self._host else {}
        cached |= {self._states.pool: self._states.cached()} if self._states else {}
        return cached | ({self._draft_pool: sides[0]} if self._draft_pool else {})

    def watch_pages(self, note: NotePages) -> None:
        if self._states:
            self._states.watch_pages(note)

    def schedules(self, frame: FrameType) -> bool:
        return str(frame.f_globals.get("__name__")).startswith("sglang.srt.managers.")

    def _is_closing(self) -> bool:
        sessions = self.scheduler.session_controller.sessions if self._sessions else {}
        return any(session.close_on_finish for session in sessions.values())

    def _holds_a_failed_transfer(self) -> bool:
        queue = self.scheduler.disagg_decode_transfer_queue if self._geometry.transfer else None
        return queue is not None and bool(queue.has_pending_deferred_releases())

    def _read_table(self) -> NDArray[Any]:
        """Each request's row. It reads the mapping too, for `_in_each_group`."""
        if self._geometry.hybrid:
            self._mapping = on_host(self._allocator.full_to_swa_index_mapping)
        return on_host(self.scheduler.req_to_token_pool.req_to_token)

    def _forward(self, batch: Any) -> Any:
        with self._running(batch) as rows:
            rows += self._rows_of(batch)
            rows[:] = list(self._states.in_step(batch, rows)) if self._states else rows
            tokens = [token for [token] in self._outside.forward(rows)]
            self._draft(rows)
        result = step_result(self._modules, batch, tokens, self._geometry.overlap)
        for step in self._device.unfinished_steps[-1:]:
            pinned.written_by(step, result.next_token_ids)
        return result

    def _verify(self, batch: Any) -> list[list[int]]:
        """As EAGLE's `verify`. A row starts at the length before the step, with its bonus token."""
        with self._running(batch) as rows:
            table = self._read_table()
            columns = batch.seq_lens, batch.req_pool_indices, batch.spec_info.bonus_tokens
            for req, start, index, bonus in zip(
                batch.reqs, *(_numbers(c).tolist() for c in columns), strict=False
            ):
                name = self._note_running(req)
                drafts = self._drafts.get(name, [0] * self._draft_count())  # None after a transfer.
                stop = start + 1 + len(drafts)
                tables = self._in_each_group(table[index, : min(stop, req.kv.kv_allocated_len)])
                writes = tuple(slots[start:] for slots in tables)
                row = Row(name, start, stop, [bonus, *drafts], writes, tables, drafts=len(drafts))
                rows.append(row._replace(is_ending=_is_ending(req)))
            if self._states:
                accepted = self._outside.accepted(rows)
                rows[:] = list(self._states.in_verification(batch, rows, accepted))
            tokens = self._outside.forward(rows)
            self._draft(rows)
        return tokens

    @contextmanager
    def _running(self, batch: Any) -> Iterator[list[Row]]:
        """Around a forward step, which adds its rows to the list."""
        worker, rows = self.scheduler.tp_worker, list[Row]()
        if (loads := worker.hicache_layer_transfer_counter) is not None:
            worker.set_hicache_consumer(batch.hicache_consumer_index)
            loads.wait_until(loads.num_layers - 1)
        with kernel_launch():
            self._device.catch_up_stream()
            yield rows
            if not self._is_emulated or not all(row.tables for row in rows):
                return
            # Arrays that follow the tensors, since torch cannot be called whenever work runs.
            table, indices = self._read_table(), _numbers(batch.req_pool_indices).tolist()
            spans = [(index, len(row.tables[0])) for index, row in zip(indices, rows, strict=False)]
            self._device.launch_table_reads(
                rows, lambda: [self._in_each_group(table[i % len(table), :n]) for i, n in spans]
            )
            if not self._geometry.speculation:  # As the runner does once it has its metadata.
                event = streams.current_stream().record_event()
                worker.model_runner.shared_read_done_event = event
            self._device.launch_step(rows, [group.pool for group in self._attention])

    def _draft(self, rows: Sequence[Row]) -> None:
        if self._geometry.speculation:
            count = self._draft_count()
            layers = slice(1 if self._draft_pool else 0)
            passes = [Drafting(row.request, count, row.stop, row.tables[layers]) for row in rows]
            self._drafts |= zip(
                (row.request for row in rows), self._outside.draft(passes), strict=True
            )

    def _note_running(self, req: Any) -> str:
        self._reqs[name := messages.name_of(req.rid)] = req, req.retraction_count
        return name

    def _draft_count(self) -> int:
        return int(self._modules.context.get_spec().speculative_num_draft_tokens - 1)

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
            name = self._note_running(req)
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
                is_ending=_is_ending(req),
            )

    def _in_each_group(self, slots: NDArray[Any]) -> Slots:
        """A slot outside the mapping has no peer, as its last entry says."""
        if not self._geometry.hybrid:
            return (slots,)
        return slots, self._mapping.take(slots, mode="clip")

    def _take_output(self, message: Any, *answered: object, **options: object) -> None:
        if isinstance(message, self._modules.messages.FlushCacheReqOutput) and message.success:
            self._outside.flushed()
            self._device.forget_host()
        for output in messages.outputs_in(self._modules, message):
            self._outside.receive(output._replace(ending=self._true_ending(output)))

    def _true_ending(self, output: Output) -> Ending | None:
        """SGLang words a timeout in mid-prompt as an abort, and some lack of room as a 503.

        It words the abort of a request that has yet to get its KV as a failed transfer.
        """
        ending = output.ending
        if ending is Ending.FAILED and output.request not in self._sender.failed:
            ending = Ending.ABORTED
        if ending is Ending.ABORTED and "req_running_timeout" in self._limits:
            return Ending.SHED
        may_shed = self._limits or (self._geometry.transfer and self._geometry.host_pages)
        return Ending.NO_ROOM if ending is Ending.SHED and not may_shed else ending


def _is_ending(req: Any) -> bool:
    return req.to_finish is not None or bool(req.finished())


def _numbers(tensor: torch.Tensor | None) -> NDArray[Any]:
    return np.zeros(0, np.int64) if tensor is None else on_host(tensor)
