"""The child in which driver, oracle and target run.

The checker outlives its target: when the child dies or hangs in a step, the parent reads that
step from the journal, and the next job gets a new child.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from kvcheck.errors import CheckError
from kvcheck.layers import layer_named
from kvcheck.lockstep.journal import SharedJournal, no_room
from kvcheck.lockstep.replay import Replay
from kvcheck.model.failure import Failure
from kvcheck.model.trace import Trace
from kvcheck.search.change import recorder
from kvcheck.search.change.files import Change
from kvcheck.search.child import POLL_SECONDS, STOP_SIGNALS, Child, ChildLost, Listener
from kvcheck.sync import SyncWatch
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvcheck.targets.target import Target
from kvoracle import Violation, properties

R = TypeVar("R")

_EXPECTED_HANG_SECONDS = 2.0
_START_UP_SECONDS = 600.0  # Outside a step: loading, building, compiling.

_loaded: LoadedTarget  # In the child.


class TargetLost(Exception):
    """The child died or hung during a step."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class TargetSpec:
    """A target, and how it is run."""

    name: str
    device: str = "cpu"
    hang_seconds: float = 20.0
    prepare: Callable[[], object] = int  # Called in each child, before the target is loaded.
    change: Change | None = None  # Whose lines are recorded as they run.

    def load(self) -> Target:
        with recorder.begin(self.change).recording():
            return load_target(self.name, self.device)

    def start_method(self) -> str:
        """Loading takes seconds and a fork takes milliseconds, but CUDA does not survive one."""
        if self.device != "cpu" or sys.platform != "linux":
            return "spawn"
        torch.set_num_threads(1)
        self.load()
        with SyncWatch(emulate=True):  # A forked child need not repeat the watch's self-test.
            return "fork"


class Worker:
    def __init__(self, target: TargetSpec) -> None:
        self.hang_seconds = target.hang_seconds
        self.on_tick: Callable[[], None] = lambda: None  # Called often while a job runs.
        self._start_method = target.start_method()
        self._child: Child | None = None
        try:
            self._folder = tempfile.TemporaryDirectory(prefix="kvcheck-")
        except OSError as error:
            raise no_room(error) from error
        self._journal = SharedJournal(path := Path(self._folder.name) / "journal")
        self._load = partial(_load, target, path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._folder.cleanup()

    @property
    def step_count(self) -> int:
        """Of all children so far."""
        return self._journal.progress().step_count

    @contextmanager
    def expecting_hangs(self, expected: bool = True) -> Iterator[None]:
        """Wait less for each, while a hang that is already known is tried again and again."""
        patience = self.hang_seconds
        self.hang_seconds = min(patience, _EXPECTED_HANG_SECONDS) if expected else patience
        try:
            yield
        finally:
            self.hang_seconds = patience

    def run(self, job: Callable[..., R], *args: Any, on_event: Listener = lambda event: None) -> R:
        """Call `job(loaded_target, *args)` in the child."""
        child = self._child = self._child or Child(self._start_method, self._load)
        seen, since = self._journal.progress(), time.monotonic()
        try:
            child.begin(_call, job, *args)
            self.on_tick()
            while not child.has_returned(POLL_SECONDS, on_event):
                self.on_tick()
                if (progress := self._journal.progress()) != seen:
                    seen, since = progress, time.monotonic()
                limit = self.hang_seconds * progress.timeout_factor or _START_UP_SECONDS
                if time.monotonic() - since > limit:
                    raise self._lost(properties.CrashHang, "still running")
        except ChildLost as lost:
            if lost.signal in STOP_SIGNALS:  # As when a CI job is cancelled.
                raise KeyboardInterrupt from None
            raise self._lost(properties.CrashDied, lost.ending) from None
        return child.result  # type: ignore[no-any-return]

    def replay(self, trace: Trace, loosely: bool = False) -> Replay:
        """A death or a hang is one more failure."""
        try:
            return self.run(LoadedTarget.replay, trace, loosely)
        except TargetLost as lost:
            return Replay([lost.failure])

    def _lost(self, violation: type[Violation], ending: str) -> Exception:
        self._stop()
        if (last := self._journal.take_interrupted()) is None:
            return CheckError(f"the worker process was lost outside any step: {ending}")
        rules = layer_named(last.trace.setup.layer).rules
        broken = [("the call", "a return", ending)]
        return TargetLost(rules.failure(last.trace, violation(broken), *last[1:]))

    def _stop(self) -> None:
        if self._child is not None:
            child, self._child = self._child, None
            child.stop()


def _load(target: TargetSpec, journal: Path) -> None:
    global _loaded
    torch.set_num_threads(1)
    sys.breakpointhook = lambda *args, **kwargs: None  # It has no terminal. `replay --pdb` has.
    target.prepare()
    _loaded = LoadedTarget(target.load(), SharedJournal(journal))


def _call(job: Callable[..., R], *arguments: Any) -> R:
    return job(_loaded, *arguments)
