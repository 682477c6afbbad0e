"""What the emulated and the real device share: hooks into torch, and who listens to them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kvcheck.sync.records import Sync, sync_at_caller

Function: TypeAlias = Callable[..., Any]
Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]

# torch's private C API, for which its type stubs are incomplete.
torch_c: Any = torch._C


class Listener(Protocol):
    syncs: list[Sync]
    launches: int


class DispatchHook(TorchDispatchMode):
    """Sees ATen operators, including those that C++ calls on its own."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operation imports torch._dynamo, which takes seconds.
        return False


class Observer(TorchFunctionMode, ABC):
    """Sees one thread's torch calls. However many watches nest, they share one observer."""

    dispatch_hook: DispatchHook

    def __init__(self) -> None:
        self.listeners: list[Listener] = []

    @abstractmethod
    def take_over_device(self) -> None:
        """Make the changes to `torch.cuda` that this observer needs."""

    @abstractmethod
    def give_back_device(self) -> None: ...

    def start(self) -> None:
        self.take_over_device()
        # Pushed directly: entering a dispatch mode also keeps books that only the compiler reads.
        torch_c._push_on_torch_function_stack(self)
        torch_c._push_on_torch_dispatch_stack(self.dispatch_hook)
        this_thread.observer = self

    def stop(self) -> None:
        this_thread.observer = None
        _remove(self.dispatch_hook, _pop_dispatch_mode, torch_c._push_on_torch_dispatch_stack)
        _remove(self, torch_c._pop_torch_function_stack, torch_c._push_on_torch_function_stack)
        self.give_back_device()

    def record(self, operation: str, *, unknown: bool = False) -> None:
        sync = sync_at_caller(operation, unknown=unknown)
        for listener in self.listeners:
            listener.syncs.append(sync)

    def count_launch(self) -> None:
        for listener in self.listeners:
            listener.launches += 1


class _ThisThread(threading.local):
    observer: Observer | None = None


this_thread = _ThisThread()


def record_if_watched(operation: str) -> None:
    if this_thread.observer is not None:
        this_thread.observer.record(operation)


@contextmanager
def suspended() -> Iterator[None]:
    observer = this_thread.observer
    if observer is None:
        yield
        return
    observer.stop()
    try:
        yield
    finally:
        observer.start()


def _pop_dispatch_mode() -> object:
    return torch_c._pop_torch_dispatch_stack(None)


def _remove(mode: object, pop: Callable[[], object], push: Callable[[object], None]) -> None:
    """Take `mode` off its stack, keeping any modes that the watched code has put above it."""
    top = pop()
    if top is not mode:
        _remove(mode, pop, push)
        push(top)
