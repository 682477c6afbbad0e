"""The device's work, which runs as late as SGLang's events allow: forward steps and host copies.

A forward step is judged as it is launched, since its tokens are needed then. What its running late
would change is made up for here: it reads its tables again, and a copy that is not ordered behind
it gets nothing from the slots that it writes.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvcheck.protocol.scheduler import Contents, Outside, Pool, Row, Slots
from kvcheck.sync.emulated import streams
from kvcheck.targets.sglang.host_pools import STATE, Transfer

_LONGEST_DELAY = 6  # In iterations.


class Device:
    def __init__(
        self, outside: Callable[[], Outside], writes_back: bool, is_decode_server: bool
    ) -> None:
        """With either of those, SGLang blocks on some copies by design."""
        self.outside = outside
        self._writes_back, self._is_decode_server = writes_back, is_decode_server
        self.pools: dict[str, Pool] = {}  # By label.
        self.on_host: dict[Any, Contents] = {}  # By host pool: a row for each of `host_slots`.
        self._pending = deque[tuple[int, streams.Work]]()  # Each with when it is due.
        self._iteration = 0

    @property
    def is_copying(self) -> bool:
        return any(isinstance(work, _Copy) and not work.done for _, work in self._pending)

    @property
    def unfinished_steps(self) -> list["_Step"]:
        return [work for _, work in self._pending if isinstance(work, _Step) and not work.done]

    def add_host_pool(self, pool: Any) -> None:
        shape = pool.size + pool.page_size, self._width(pool.label)
        self.on_host[pool] = np.zeros(shape, np.int64)

    def forget_host(self) -> None:
        for contents in self.on_host.values():
            contents[:] = 0

    def tick(self) -> None:
        self._iteration += 1
        while self._pending and self._pending[0][0] <= self._iteration:
            work = self._pending.popleft()[1]
            streams.complete([*work.after, work])

    def catch_up_stream(self) -> None:
        """Call it before work that runs at once."""
        streams.run(streams.current_stream().unfinished())

    def launch_table_reads(self, rows: Sequence[Row], read: Callable[[], list[Slots]]) -> None:
        self._launch(_TableReads(self, rows, read))

    def launch_step(self, rows: Sequence[Row], attention: Sequence[Pool]) -> None:
        self._launch(_Step(rows, attention))

    def launch_copy(self, to_host: bool, pool: Any, host: list[int], device: list[int]) -> None:
        label = pool.label
        may_be_awaited = self._is_decode_server or (to_host and self._writes_back)
        copy = _Copy(to_host, label, host, self.slots(label, device), may_be_awaited)
        ordered = streams.current_stream().unfinished()
        racing = [step for step in self.unfinished_steps if step not in ordered]
        copy.device, copy.host = self, self.on_host[pool]
        copy.is_safe = ~np.isin(
            copy.device_slots, [s for step in racing for s in step.writes(label)]
        )
        self._launch(copy)

    def slots(self, label: str, indices: Sequence[int]) -> list[int]:
        """As the oracle numbers them."""
        width = self._width(label)
        return [width * index + part for index in indices for part in range(width)]

    def _width(self, label: str) -> int:
        return self.pools[STATE].page_size if label == STATE else 1

    def _launch(self, work: streams.Work) -> None:
        self._pending.append((self._iteration + _LONGEST_DELAY, work))
        streams.current_stream().launch(work)


class _TableReads(streams.Work):
    def __init__(
        self, device: Device, rows: Sequence[Row], read: Callable[[], list[Slots]]
    ) -> None:
        self._device, self._read = device, read
        self._rows = [row._replace(tables=tuple(map(np.array, row.tables))) for row in rows]

    def on_run(self) -> None:
        for row, tables in zip(self._rows, self._read(), strict=True):
            self._device.outside().reread(row, tables)


class _Step(streams.Work):
    def __init__(self, rows: Sequence[Row], attention: Sequence[Pool]) -> None:
        self._states = [slot for row in rows for use in row.states for _, slot in use.writes]
        self._slots = {
            pool.label: [slot for row in rows for slot in row.writes[index].tolist()]
            for index, pool in enumerate(attention)
        }

    def writes(self, label: str) -> list[int]:
        return self._states if label == STATE else self._slots[label]


class _Copy(Transfer):
    device: Device
    host: Contents
    is_safe: Any  # For each of its device slots: whether it is ordered behind their writers.
    _under_way: Contents | None = None

    def on_run(self) -> None:
        outside, pool = self.device.outside(), self.device.pools[self.pool]
        if self.to_host:
            self._under_way = outside.save(pool, self.device_slots) * self.is_safe
            return
        for earlier in sorted(self.after, key=lambda work: work.number):
            if isinstance(earlier, _Copy):
                earlier.on_done()  # The host cannot know that yet, but this copy reads behind it.
        outside.restore(pool, self.device_slots, self.host[self.host_slots].ravel() * self.is_safe)

    def on_done(self) -> None:
        if self._under_way is not None:
            self.host[self.host_slots] = self._under_way.reshape(-1, self.host.shape[1])
            self._under_way = None
