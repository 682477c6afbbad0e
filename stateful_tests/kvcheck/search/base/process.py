"""The base runs in a new interpreter, since this one has the target's modules under its names."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from kvcheck.errors import CheckError
from kvcheck.lockstep.replay import Replay
from kvcheck.model.failure import Failure
from kvcheck.model.trace import Trace
from kvcheck.search.base.location import Base
from kvcheck.search.child import Child
from kvcheck.search.worker import TargetSpec, Worker
from kvcheck.targets.loaded import LoadedTarget, Shape

R = TypeVar("R")

_worker: Worker  # In the child that holds the base.


class BaseProcess:
    def __init__(self, target: TargetSpec, base: Base) -> None:
        self._name, self._spec = base.name, replace(target, name=str(base.package), change=None)
        self._child: Child | None = None  # It starts on first use, as most searches find nothing.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if self._child is not None:
            with self._child, suppress(CheckError):
                if kind is not KeyboardInterrupt:  # It may then be in the middle of a call.
                    self._call(_close)

    def having(self, shapes: list[Shape]) -> list[Shape]:
        return self._call(_having, shapes)

    def replay(self, traces: Sequence[Trace], loosely: bool = True) -> list[list[Failure]]:
        return self._call(_replay, traces, loosely)

    def last_waits(self, traces: Sequence[Trace]) -> list[int | None]:
        return self._call(_last_waits, traces)

    def _call(self, job: Callable[..., R], *arguments: Any) -> R:
        self._child = self._child or Child("spawn", partial(_open, self._spec))
        try:
            return self._child.call(job, *arguments)
        except CheckError as error:
            raise CheckError(f"cannot compare with --base {self._name}: {error}") from error


def replay_each(
    worker: Worker, traces: Sequence[Trace], loosely: bool = True
) -> list[list[Failure]]:
    return [_outcome(worker, trace, loosely).failures for trace in traces]


def last_waits(worker: Worker, traces: Sequence[Trace]) -> list[int | None]:
    return [_outcome(worker, trace, loosely=False).last_waits for trace in traces]


def _outcome(worker: Worker, trace: Trace, loosely: bool) -> Replay:
    """Where the base lacks one of the options, such as a built Rust core, it runs without that."""
    options = trace.setup.options
    for kept in (options, *(tuple(o for o in options if o != left_out) for left_out in options)):
        try:
            setup, _ = worker.run(LoadedTarget.adopt, replace(trace.setup, options=kept))
        except CheckError:
            continue
        return worker.replay(Trace(setup, trace.steps), loosely)
    return Replay([])  # It lacks that part, so all that is found there is new.


def _open(base: TargetSpec) -> None:
    global _worker
    _worker = Worker(base)


def _close() -> None:
    _worker.__exit__()


def _last_waits(traces: Sequence[Trace]) -> list[int | None]:
    return last_waits(_worker, traces)


def _having(shapes: list[Shape]) -> list[Shape]:
    return _worker.run(LoadedTarget.having, shapes)


def _replay(traces: Sequence[Trace], loosely: bool) -> list[list[Failure]]:
    return replay_each(_worker, traces, loosely)
