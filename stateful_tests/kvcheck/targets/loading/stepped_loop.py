"""Runs an engine's endless loop one iteration at a time.

The loop is entered once, as it may keep results in flight in local variables. It runs in a
greenlet and not in a thread, since the sync watch and torch's modes belong to one thread.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet

_PADDING = 32  # Calls through native code, each of which is two native frames or more.


class LoopEnded(Exception):
    """The engine has left its loop, though nobody asked it to."""


def new_greenlet(run: Callable[[], object]) -> greenlet:
    """Each of torch's errors walks up 64 native frames, and crashes if it leaves the greenlet's."""
    return greenlet(partial(_nested, _PADDING, run))


def _nested(depth: int, run: Callable[[], object]) -> object:
    return operator.call(_nested, depth - 1, run) if depth else run()


class SteppedLoop:
    def __init__(self, run: Callable[[], object]) -> None:
        self._loop = new_greenlet(run)
        self._has_gradients = torch.is_grad_enabled()

    def wait_for_input(self) -> Any:
        """For the engine, once an iteration. Returns what `iterate` is given next."""
        assert self._loop.parent is not None
        return self._loop.parent.switch()

    def start(self) -> None:
        """Runs up to the first wait for input."""
        self._enter(self._loop.switch)

    def iterate(self, inputs: object) -> None:
        """Raises what the loop raises."""
        self._enter(self._loop.switch, inputs)

    def close(self) -> None:
        with suppress(Exception):
            self._enter(self._loop.throw)

    def _enter(self, switch: Callable[..., object], *arguments: object) -> None:
        if self._loop.dead:
            raise LoopEnded
        self._loop.parent = getcurrent()
        with torch.set_grad_enabled(self._has_gradients):  # The loop's own mode stays inside it.
            switch(*arguments)
            self._has_gradients = torch.is_grad_enabled()
        if self._loop.dead:
            raise LoopEnded("the event loop has returned")
