"""A decode server's far end: a prefill server that sends each request's KV and its first token.

The trace says when a transfer ends. With `half` it fails, and with `nothing` the sender is never
heard of again. One that is told of an abort goes on writing for a little.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from kvcheck.protocol.scheduler import Arrival, Load
from kvcheck.sync.observer import suspended
from kvcheck.targets.sglang.host_pools import FULL, STATE, SWA
from kvcheck.targets.sglang.scheduler.device import Device
from kvcheck.targets.sglang.scheduler.modules import Modules, nothing

HOST, PORT = "prefill.invalid", 1
RELEASE_TIMEOUT = 0.55  # In seconds: how long SGLang waits for the sender to confirm an abort.
_STOPPING_SECONDS = 0.24
_FAILED, _BOOTSTRAPPING, _WAITING_FOR_INPUT, _TRANSFERRING, _SUCCESS = range(5)  # `KVPoll`


class Sender:
    current: ClassVar["Sender"]

    def __init__(self, device: Device, now: Callable[[], float]) -> None:
        Sender.current, self._device, self.now = self, device, now
        self.scheduler: Any = None
        self.failed: set[str] = set()  # The requests whose transfer has.
        self.arrivals: dict[str, Arrival] = {}  # For the next iteration.
        self.silent_rooms: set[int] = set()
        self._names: list[str] = []  # By room, from 1.
        self._sending: dict[str, tuple[_Receiver, Load]] = {}

    def room_for(self, name: str) -> int:
        self._names.append(name)
        return len(self._names)

    def is_writing(self, room: int) -> bool:
        return self._names[room - 1] in self._sending

    def tick(self) -> None:
        for name, (receiver, _) in list(self._sending.items()):
            if name in self.arrivals or self.now() >= receiver.aborted_at + _STOPPING_SECONDS:
                self._end(name, self.arrivals.pop(name, Arrival.HALF))

    def start(self, receiver: "_Receiver", pages: Any, states: Any, start: int) -> None:
        """Into the pages that it has been told of, which it pairs with its own from the end."""
        pools, name = self._device.pools, self._names[receiver.room - 1]
        stop, size = receiver.length(), pools[FULL].page_size
        kinds = dict(zip(receiver.kv_mgr.kv_args.state_types, states or (), strict=False))
        tables = []
        for listed in [pages, *([kinds.get("swa", ())] if SWA in pools else [])]:
            slots = (np.asarray(listed, np.int64)[:, None] * size + np.arange(size)).ravel()
            before = np.zeros(max(0, -(-stop // size) * size - len(slots)), np.int64)
            tables.append(np.concatenate([before, slots]))
        state = (
            [self._device.slots(STATE, np.ravel(kinds["mamba"]).tolist())] if STATE in pools else []
        )
        load = Load(name, start, stop, tuple(tables), (), tuple(state))
        self._sending[name] = receiver, load
        self._device.outside().load(load, len(self._device.unfinished_steps))

    def _end(self, name: str, arrives: Arrival) -> None:
        receiver, load = self._sending.pop(name)
        stops = {Arrival.WHOLE: load.stop, Arrival.HALF: (load.start + load.stop) // 2}
        stop = min(stops.get(arrives, load.start), load.stop - (arrives is not Arrival.WHOLE))
        token = self._device.outside().landed(name, stop)
        if arrives is Arrival.WHOLE:
            buffers = self.scheduler.disagg_metadata_buffers
            with suspended():
                buffers.output_ids[receiver.metadata_index, 0] = token
                buffers.bootstrap_room[receiver.metadata_index, 0] = receiver.room
        elif receiver.status == _TRANSFERRING:
            self.failed.add(name)
        self.silent_rooms.update([receiver.room] if arrives is Arrival.NOTHING else [])
        if receiver.status == _TRANSFERRING:
            receiver.conclude(_SUCCESS if arrives is Arrival.WHOLE else _FAILED)


class _Manager:
    supports_host_destination = False
    enable_deferred_decode_kv_release = True
    register_deferred_abort_room = clear_deferred_abort_state = submit_prefill_recompute = nothing

    def __init__(self, kv_args: Any, *more: object) -> None:
        self.kv_args = kv_args
        self.prefill_info_table = {f"{HOST}:{PORT}": SimpleNamespace(dp_size=1)}

    def is_abort_release_safe(self, room: int, required_acks: int) -> bool:
        sender = Sender.current
        return not required_acks or not (sender.is_writing(room) or room in sender.silent_rooms)


class _Receiver:
    require_staging = supports_host_destination = False
    bootstrap_infos = ("one rank",)
    clear = nothing

    def __init__(self, mgr: _Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.kv_mgr, self.room = mgr, bootstrap_room
        self.status, self.metadata_index = _BOOTSTRAPPING, 0
        self.conclude_state: int | None = None
        self.abort_notified, self.aborted_at = False, float("inf")

    def init(self, prefill_dp_rank: int) -> None:
        self.status = self.status and _WAITING_FOR_INPUT

    def poll(self) -> int:
        return self.status

    def send_metadata(
        self, pages: Any, index: int, states: Any = None, decode_prefix_len: int | None = None
    ) -> None:
        if self.status == _WAITING_FOR_INPUT:
            self.status, self.metadata_index = _TRANSFERRING, index
            Sender.current.start(self, pages, states, decode_prefix_len or 0)

    def length(self) -> int:
        """The prompt, and for a request that is sent anew all of its answer but the last token."""
        scheduler = Sender.current.scheduler
        queues = scheduler.disagg_decode_prealloc_queue, scheduler.disagg_decode_transfer_queue
        entries = (e for q in queues for e in getattr(q.queue, "items", q.queue.__iter__)())
        req = next(entry.req for entry in entries if entry.kv_receiver is self)
        return len(req.origin_input_ids) + max(0, len(req.output_ids) - 1)

    def conclude(self, status: int) -> None:
        self.status = self.conclude_state = status

    def abort(self) -> None:
        self.conclude(_FAILED)
        self.ensure_abort_notified()

    def ensure_abort_notified(self, force_arm: bool = False) -> None:
        self.abort_notified, self.aborted_at = True, min(self.aborted_at, Sender.current.now())

    def failure_exception(self) -> None:
        raise ConnectionError("the transfer has failed")


@cache
def install(modules: Modules) -> None:
    """In place of every transfer backend."""
    with suspended():
        decode, base = (
            modules.load("disaggregation.decode"),
            modules.load("disaggregation.base.conn"),
        )
    classes = {"kvargs": base.KVArgs, "manager": _Manager, "receiver": _Receiver}
    decode.get_kv_class = lambda backend, kind: classes[kind.value]
