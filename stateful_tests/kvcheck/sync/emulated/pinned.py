"""Copies from and to pinned memory that do not block, as `Work` that runs late.

Only inside `late`: elsewhere they are done at once, so that watched code gets right results.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from kvcheck.sync.emulated import streams
from kvcheck.sync.emulated.dispatch import EmulatedDispatch
from kvcheck.sync.emulated.memory import storage_of
from kvcheck.sync.records import Sync, sync_at_caller

_IN_NUMPY = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32}
_ANYTHING = 77  # In memory that has not been written.
_MOST_PENDING = 16  # A real device is not behind for ever either.


class _Copy(streams.Work):
    is_brief = True

    def __init__(self, host: NDArray[Any]) -> None:
        self.host, self.values = host, host.copy()


class _Upload(_Copy):
    def __init__(self, host: NDArray[Any]) -> None:
        super().__init__(host)
        self.launch = sync_at_caller("upload")

    def check_source(self) -> None:
        if self.host.tobytes() != self.values.tobytes():
            self.values = self.host.copy()
            _rewritten.append(self.launch)

    on_done = check_source


class _Download(_Copy):
    hidden: NDArray[Any]  # What the host has until it is done.

    def __init__(self, host: NDArray[Any], source: Tensor) -> None:
        super().__init__(host)
        writer = getattr(storage_of(source), "_kvcheck_writer", None)
        if writer and not writer.done and writer not in streams.current_stream().unfinished():
            self.values[...] = _ANYTHING

    def on_done(self) -> None:
        if _is_late:  # Between calls it shows already.
            self.host[...] = self.values


_pending: deque[_Copy] = deque()
_rewritten: list[Sync] = []
_is_late = False


@contextmanager
def late(is_on: bool) -> Iterator[list[Sync]]:
    """For one call of a target. Afterwards the list has each upload whose source was rewritten.

    Outside it every download shows, since the checker reads the target only after the device.
    """
    global _is_late
    _rewritten.clear()
    for copy in reversed(_pending):
        if isinstance(copy, _Download) and not copy.done:
            copy.host[...] = copy.hidden
    _is_late = is_on
    try:
        yield _rewritten
    finally:
        _is_late = False
        for copy in (copy for copy in _pending if not copy.done):
            if isinstance(copy, _Upload):
                copy.check_source()
            elif isinstance(copy, _Download):
                copy.hidden = copy.host.copy()
                copy.host[...] = copy.values


def restart() -> None:
    _pending.clear()


def written_by(work: streams.Work, result: Tensor) -> None:
    """A download of it must then be ordered behind that work."""
    storage_of(result)._kvcheck_writer = work


def upload(hook: EmulatedDispatch, source: Tensor) -> None:
    if (host := _memory_of(hook, source)) is not None:
        _launch(_Upload(host))


@contextmanager
def download(hook: EmulatedDispatch, target: Tensor, source: Tensor) -> Iterator[None]:
    """Around the writing of `target`, which is then undone until the copy is done."""
    host = _memory_of(hook, target)
    before = None if host is None else host.copy()
    yield
    if host is not None:
        copy = _Download(host, source)
        host[...] = before
        _launch(copy)


def download_to_new(hook: EmulatedDispatch, target: Tensor, source: Tensor) -> None:
    if (host := _memory_of(hook, target)) is not None:
        copy = _Download(host, source)
        host[...] = _ANYTHING
        _launch(copy)


def _memory_of(hook: EmulatedDispatch, tensor: Tensor) -> NDArray[Any] | None:
    if not _is_late or tensor.dtype not in _IN_NUMPY or tensor.requires_grad:
        return None
    memory: NDArray[Any] = hook.run_unseen(Tensor.numpy, (tensor,), {})
    return memory


def _launch(copy: _Copy) -> None:
    streams.current_stream().launch(copy)
    _pending.append(copy)
    while len(_pending) > _MOST_PENDING or _pending[0].done:
        streams.complete([_pending.popleft()])
