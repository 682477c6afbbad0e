"""An engine's worker threads as greenlets, which run only when they are told to."""

import queue
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from greenlet import getcurrent

from kvcheck.targets.loading.stepped_loop import new_greenlet


class Thread:
    """It runs until it waits for a `Queue` that is empty."""

    ident = 1

    def __init__(
        self, target: Callable[..., object], args: tuple[object, ...] = (), **options: Any
    ) -> None:
        self.name = options.get("name", "")
        self.awaited: Queue | None = None
        self._greenlet = new_greenlet(lambda: target(*args))

    def start(self) -> None:
        _threads.append(self)
        self.resume()

    def is_alive(self) -> bool:
        return self in _threads and not self._greenlet.dead

    def join(self, timeout: float | None = None) -> None:
        for _ in _threads:  # One may wait for another to end.
            for each in filter(Thread.is_alive, _threads):
                each.resume()

    def resume(self) -> None:
        self._greenlet.parent = getcurrent()
        self._greenlet.switch()


class Queue(queue.Queue[Any]):
    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        thread = next((each for each in _threads if each._greenlet is getcurrent()), None)
        if block and self.empty() and thread is not None:
            thread.awaited = self
            assert thread._greenlet.parent is not None
            thread._greenlet.parent.switch()
        return super().get(block=False)


_threads: list[Thread] = []
THREADING = SimpleNamespace(**vars(threading) | {"Thread": Thread})  # For the module.


def ready() -> list[Thread]:
    return [t for t in _threads if t.is_alive() and t.awaited is not None and not t.awaited.empty()]


def run_all() -> None:
    while threads := ready():
        threads[0].resume()


def restart() -> None:
    """Ends those of an earlier engine."""
    while _threads:
        (ending := _threads.pop()._greenlet).parent = getcurrent()
        ending.throw()
