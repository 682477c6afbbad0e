"""The lockstep of the cache layer."""

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from kvcheck.errors import CheckError, one_line
from kvcheck.layers.allocator.calls import CallSpy
from kvcheck.layers.allocator.history import PageHistory
from kvcheck.layers.cache.engine import CacheEngine
from kvcheck.layers.cache.hard_cases import reached
from kvcheck.layers.cache.situations import situation
from kvcheck.layers.cache.snapshots import SnapshotReader
from kvcheck.layers.cache.view import cache_view
from kvcheck.lockstep.source_lines import is_engines
from kvcheck.lockstep.step import Lockstep
from kvcheck.lockstep.view import StateView
from kvcheck.model.failure import Situation
from kvoracle import Illegal, Violation
from kvoracle.cache import commands as c
from kvoracle.cache.oracle import CacheOracle
from kvoracle.cache.snapshot import CacheSnapshot
from kvoracle.tokens import spell

_TOKEN_FIELDS = "accepted", "prompt", "tokens"  # An engine is given these as bytes.


class CacheLockstep(Lockstep):
    engine: CacheEngine
    oracle: CacheOracle

    def __post_init__(self) -> None:
        super().__post_init__()
        self.oracle = CacheOracle(self.setup.geometry, self.engine.caches_prefixes)
        self._history: PageHistory | None = None
        self._reader = SnapshotReader(self.engine, self.oracle)
        self._spy = CallSpy(self.engine.allocator)
        if self.engine.judges_frees:
            self._spy.watch(self.setup.geometry)

    def watch_pages(self) -> None:
        if self.engine.judges_frees:
            self._history = PageHistory(self.setup.geometry, is_engines)
            self._history.watch(self.engine.allocator.allocator)
            self._spy.on_free = self._history.freed

    def offers(self, kind: type[c.CacheCommand]) -> bool:
        return kind.applies(self.setup.geometry) and _method(kind) in self.engine.operations

    def unchecked_operations(self) -> set[str]:
        needed = {_method(kind) for kind in c.CACHE_COMMANDS if kind.applies(self.setup.geometry)}
        if not self.engine.caches_prefixes:
            needed.discard(c.UnlockSwa.verb)  # It has no locks.
        return needed - self.engine.operations.keys()

    def check(self, command: c.CacheCommand) -> None:
        self.oracle.check(command)
        if _method(type(command)) not in self.engine.operations:
            raise Illegal(f"this target has no {command.verb}")
        verb = "admit" if isinstance(command, c.Readmit) else command.verb
        if reason := self.engine.why_not(verb, command.names):
            raise Illegal(reason)

    def situation(self, command: c.CacheCommand) -> Situation:
        return situation(self.oracle, command)

    def hard_cases(self, command: c.CacheCommand, situation: Situation) -> Iterator[str]:
        return reached(self.oracle, command, situation)

    def operation(self, command: c.CacheCommand) -> str:
        return self.engine.operations[_method(type(command))]

    def fingerprint(self) -> Hashable:
        below = self.engine.allocator
        return self.engine.fingerprint(), below.fingerprint(below.allocator)

    def view(self) -> StateView:
        return cache_view(self.oracle, self.snapshot())

    def _run(self, command: c.CacheCommand) -> Iterator[Violation]:
        method = self.engine.method(_method(type(command)))
        try:
            returned = self.monitor.call(self.operation(command), method, *self._arguments(command))
        finally:
            # Settles count as waits here, since a cache can always use segment frees.
            if self.engine.allocator.may_sync:
                self.monitor.syncs.clear()
            illegal_calls, self._spy.violations = self._spy.violations, []
            yield from illegal_calls
        result = returned.tolist() if isinstance(returned, Tensor) else returned
        if not isinstance(command, c.Allocation):
            result = None
        elif result is None or result is False:
            self.refused = len(self.steps)
        whole = len(self.steps) > self.light_steps
        after = self.snapshot(None if whole else command)
        try:
            yield from self.oracle.step(command, result, after, whole)
        except Violation as violation:
            raise (self._history.explain(violation) if self._history else violation) from None

    def _compare_whole(self) -> None:
        self.oracle.compare(self.snapshot())

    def snapshot(self, only_of: c.CacheCommand | None = None) -> CacheSnapshot:
        try:
            return self._reader.read(only_of)
        except (CheckError, Violation, MemoryError):
            raise
        except Exception as error:
            raise CheckError(f"cannot read the cache's state: {one_line(error)}") from error

    def _arguments(self, command: c.CacheCommand) -> tuple[Any, ...]:
        if isinstance(command, c.Admit | c.Readmit):
            arriving = command.arriving(self.oracle)
            return command.request, arriving.tokens, arriving.shield > 0
        if isinstance(command, c.Prefill):
            return ([(name, len(span)) for name, span in command.spans(self.oracle).items()],)
        if isinstance(command, c.Reserve):
            return command.requests, command.drafts
        fields = vars(command).items()
        return tuple(spell(value) if name in _TOKEN_FIELDS else value for name, value in fields)


def _method(kind: type[c.CacheCommand]) -> str:
    """The `CacheEngine` method that carries out that kind of command."""
    return "admit" if issubclass(kind, c.Admit | c.Readmit) else kind.verb
