"""FreeToken's own loop, with kvcheck as its clients and its model."""

from collections.abc import Mapping
from typing import Any

from kvcheck.protocol import Spec, whole_pages
from kvcheck.protocol import scheduler as p
from kvcheck.sync import kernel_launch
from kvcheck.targets.freetoken.server import Server, Settings, Shape

_ENDINGS = {None: None, "length": p.Ending.LENGTH, "stop": p.Ending.STOP}


class Loop(p.Scheduler):
    def __init__(self, server: Server, spec: Spec) -> None:
        if spec.pages < 2:
            raise p.StartUpRefused("FreeToken needs two pages or more")
        given = {k: int(v) for k, v in spec.options.items() if k in Settings._fields}
        # No batch outgrows the pool, and the default of 8192 would make a naive SWA pool huge.
        settings = Settings(max_extend_tokens=spec.pages * spec.page_size)._replace(**given)
        asked = Shape(spec.page_size, spec.pages, spec.swa_pages, spec.window, 0, spec.row_length)
        engine = server.start(asked, spec.options["cache"], settings, self._forward)
        engine.receive_msg, engine.send_result = self._receive, self._send
        self._server, self._engine, self._manager = server, engine, engine.cache_manager
        self.loop_name = "overlap_loop" if "overlap" in spec.features else "normal_loop"
        self._rows = p.Pool("request row", settings.max_running_req, 1)
        self.groups: list[p.Group] = [p.FullAttention(p.Pool("full", spec.pages, spec.page_size))]
        if swa := self._manager.swa_pool:
            self.groups += [p.SlidingWindow(p.Pool("SWA", swa.swa_num_tokens - 1, 1), spec.window)]
        self._names: list[str] = []  # By uid.
        self._open: list[str] = []
        self._inbox: list[Any] = []
        self._in_flight: Any = None

    def submit(self, request: p.Request) -> None:
        uid, prompt, new = len(self._names), list(request.prompt), request.options.new
        self._inbox.append(self._server.request(uid, prompt, new, request.stop_token))
        self._names.append(request.name)
        self._open.append(request.name)

    def abort(self, name: str | None) -> None:
        for each in self._open if name is None else [name]:
            self._inbox.append(self._server.messages.AbortBackendMsg(self._names.index(each)))

    def step(self, outside: p.Outside) -> None:
        self._outside = outside
        if self.loop_name == "overlap_loop":
            self._in_flight = self._engine.overlap_loop(self._in_flight)
        else:
            self._engine.normal_loop()

    def snapshot(self) -> p.Snapshot:
        engine, manager = self._engine, self._manager
        free = [manager.free_slots // manager.page_size]
        free += [manager.swa_pool._swa_free - 1] if manager.swa_pool else []
        pools = {group.pool: pages for group, pages in zip(self.groups, free, strict=True)}
        held = [*self._in_flight[0].batch.reqs] if self._in_flight else []
        held += engine.decode_manager.running_reqs
        held += [each.chunked_req for each in engine.prefill_manager.pending_list]
        running = {self._names[r.uid]: self._tables(r) for r in held if r and r.table_idx >= 0}
        pools[self._rows] = engine.table_manager._free_slots
        return p.Snapshot(pools, running, steps_in_flight=int(self._in_flight is not None))

    def cached(self) -> Mapping[p.Pool, p.Cached]:
        manager, tree = self._manager, self._manager.prefix_cache
        if manager.cache_type == "naive":
            return {}
        full, swa = [(list[int](), list[int]()) for _ in range(2)]  # Evictable, and locked.
        nodes = list((tree.root if manager.is_swa else tree.root_node).children.values())
        for node in nodes:
            nodes += node.children.values()
            full[node.ref_count > 0].extend(whole_pages(node.value.tolist(), manager.page_size))
            if manager.is_swa and not node.swa_tombstone:
                swa[node.swa_ref_count > 0].extend(self._by_group(node.value)[1].tolist())
        cached = {self.groups[0].pool: p.Cached(*full, tree.size_info.evictable_size)}
        if manager.is_swa:
            cached[self.groups[1].pool] = p.Cached(*swa, tree.swa_evictable)
        return cached

    def _forward(self, batch: Any) -> list[int]:
        rows, lengths = [], [request.extend_len for request in batch.reqs]
        with kernel_launch():
            sent = [t.split(lengths) for t in (batch.positions, batch.input_ids, batch.out_loc)]
            for request, positions, tokens, slots in zip(batch.reqs, *sent, strict=True):
                span = self._names[request.uid], int(positions[0]), int(positions[-1]) + 1
                both = self._by_group(slots), self._tables(request)
                rows.append(p.Row(*span, tokens, *both, other_stops=(request.device_len,)))
        return [token for [token] in self._outside.forward(rows)]

    def _tables(self, request: Any) -> tuple[Any, ...]:
        return self._by_group(
            self._engine.engine.page_table[request.table_idx, : request.device_len]
        )

    def _by_group(self, slots: Any) -> tuple[Any, ...]:
        """The SWA pool counts from 1, and its slot 0 means no peer."""
        swa = self._manager.swa_pool
        return (slots, swa.translate_loc_from_full_to_swa(slots) - 1) if swa else (slots,)

    def _receive(self, blocking: bool) -> list[Any]:
        if blocking:  # As its own socket code does before it waits.
            self._engine.run_when_idle()
        messages, self._inbox = self._inbox, []
        return messages

    def _send(self, replies: list[Any]) -> None:
        for reply in replies:
            kind = type(reply).__name__
            if kind == "DetokenizeMsg":
                self._tell(reply.uid, [reply.next_token], _ENDINGS[reply.finish_reason])
            elif kind == "ErrorReplyMsg" and reply.error != "request aborted":
                self._tell(reply.uid, [], p.Ending.NO_ROOM)
            # It acknowledges every abort, and its front end drops those that come too late.
            elif kind == "ErrorReplyMsg" and self._names[reply.uid] in self._open:
                self._tell(reply.uid, [], p.Ending.ABORTED)
            elif kind == "FlushCacheResultMsg" and reply.status == "ok":
                self._outside.flushed()

    def _tell(self, uid: int, tokens: list[int], ending: p.Ending | None) -> None:
        self._outside.receive(p.Output(self._names[uid], tokens, ending))
        self._open = [name for name in self._open if not ending or name != self._names[uid]]


class FlushingLoop(Loop):
    """For the releases that can flush."""

    def flush(self) -> None:
        self._inbox.append(self._server.messages.FlushCacheBackendMsg(request_id=""))
