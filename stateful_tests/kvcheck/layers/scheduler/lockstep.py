"""The lockstep of the scheduler layer."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from kvcheck.errors import CheckError, one_line
from kvcheck.layers.allocator.calls import CallSpy
from kvcheck.layers.allocator.history import PageHistory
from kvcheck.layers.scheduler import hard_cases
from kvcheck.layers.scheduler.engine import SchedulerEngine
from kvcheck.layers.scheduler.outside import Judged
from kvcheck.layers.scheduler.view import describe_iteration, describe_sizes, scheduler_view
from kvcheck.lockstep.step import Lockstep
from kvcheck.lockstep.view import StateView
from kvcheck.model.failure import Situation
from kvcheck.protocol.scheduler import Request
from kvoracle import Feature, Illegal, Violation, properties
from kvoracle.commands import Command
from kvoracle.scheduler import commands as c
from kvoracle.scheduler.observed import Ending
from kvoracle.scheduler.oracle import SchedulerOracle

R = TypeVar("R")

_OPTIONAL: tuple[type[Command], ...] = c.Flush, c.Pause, c.Resume, c.Land, c.Close, c.CatchUp
_NEEDS: dict[type[Command], Feature] = {c.Land: Feature.TRANSFER, c.CatchUp: Feature.HOST}
_NEEDS |= dict.fromkeys((c.Turn, c.Close), Feature.STREAMING)


class SchedulerLockstep(Lockstep):
    engine: SchedulerEngine
    oracle: SchedulerOracle

    def __post_init__(self) -> None:
        super().__post_init__()
        engine, geometry = self.engine, self.setup.geometry
        self.oracle = SchedulerOracle(geometry, engine.groups, engine.terms)
        self._happenings: list[str] = []  # One for each step.
        self._has_raised = False
        self._history, self._spy = PageHistory(geometry, engine.schedules), None
        if engine.allocator is not None:
            self._history.watch(engine.allocator.allocator)
            self._spy = CallSpy(engine.allocator, self._history.freed)
            self._spy.watch(geometry)
        engine.watch_pages(self._history.note)
        self._lacking = {kind for kind in _OPTIONAL if not engine.offers(kind.verb)}

    def offers(self, kind: type[Command]) -> bool:
        needed = None if kind is c.CatchUp else _NEEDS.get(kind)  # A decode server may copy too.
        return kind not in self._lacking and needed in (None, *self.setup.geometry.features)

    def unchecked_operations(self) -> set[str]:
        return {kind.verb for kind in self._lacking - _NEEDS.keys()}

    def check(self, command: Command) -> None:
        if type(command) in self._lacking:
            raise Illegal(f"the target has no {command.verb}")
        self.oracle.check(command)

    def situation(self, command: Command) -> Situation:
        return hard_cases.situation(self.oracle)

    def hard_cases(self, command: Command, situation: Situation) -> Iterable[str]:
        return hard_cases.of_command(self.oracle, command)

    def operation(self, command: Command) -> str:
        return self.engine.loop_name

    def view(self) -> StateView:
        engine = self.engine
        variant = self.setup.geometry.variant
        below = engine.allocator.snapshot(variant)[0] if engine.allocator else None
        return scheduler_view(self.oracle, _read(engine.snapshot), _read(engine.cached), below)

    def calls(self) -> tuple[str, ...]:
        first = filter(None, (describe_sizes(self.oracle), *self._happenings[:1]))
        return "; ".join(first), *self._happenings[1:]

    def _has_worked(self, command: Command) -> bool:
        """A request counts once it has been served, which `_note_outcome` sees."""
        return isinstance(command, c.Step)

    def _run(self, command: Command) -> Iterator[Violation]:
        self._happenings.append("")
        if not isinstance(command, c.Step):
            self.oracle.send(command)
            self._send(command)
            return
        try:
            yield from self._iterate()
        except Violation as violation:
            raise self._history.explain(violation) from violation.__cause__
        finally:
            self._happenings[-1] = describe_iteration(self.oracle, self._has_raised)
        self._note_outcome()

    def _send(self, command: Command) -> None:
        engine = self.engine
        if isinstance(command, c.Asking):
            sent = self.oracle.requests[command.request]
            engine.submit(Request(sent.name, sent.prompt, sent.stop_token, command))
        elif isinstance(command, c.Abort | c.AbortAll):
            engine.abort(command.request if isinstance(command, c.Abort) else None)
        elif isinstance(command, c.Land):
            engine.land(command.request, command.arrives)
        elif isinstance(command, c.CatchUp):
            engine.catch_up(command.stored)
        elif isinstance(command, c.Close):
            engine.close(command.session)
        elif isinstance(command, c.Pause):
            engine.pause(command.mode)
        else:
            engine.flush() if isinstance(command, c.Flush) else engine.resume()

    def _iterate(self) -> Iterator[Violation]:
        engine, oracle = self.engine, self.oracle
        outside = Judged(oracle, self._history.freeze)
        oracle.begin()
        try:
            self.monitor.call(engine.loop_name, engine.step, outside)
        except properties.CrashException as crash:
            self._has_raised = True
            if outside.fault is None:  # Otherwise the crash only follows from that.
                outside.fault = self._behind(crash)
        finally:
            self._history.catch_up()
            yield from outside.survived
            while self._spy and self._spy.violations:
                yield self._spy.violations.pop(0)
        if outside.fault is not None:
            raise outside.fault
        yield from oracle.end(_read(engine.snapshot), lambda: _read(engine.cached))

    def _behind(self, crash: Violation) -> Violation:
        """What is wrong with the pages, with the crash beside it. If nothing is, the crash."""
        engine = self.engine
        try:
            self.oracle.judge_after_crash(_read(engine.snapshot), lambda: _read(engine.cached))
        except CheckError:  # The crash may have left the engine half changed.
            pass
        except Violation as violation:
            return type(violation)([*violation.differences, *crash.differences])
        return crash

    def _note_outcome(self) -> None:
        self._reach(hard_cases.of_iteration(self.oracle))
        for name, ending in self.oracle.iteration.ended:
            request, outcome = self.oracle.requests[name], (self._code_path, c.Submit)
            if ending in (Ending.LENGTH, Ending.STOP) and request.delivered:
                self.statistics.completed.add(outcome)
            elif ending is Ending.NO_ROOM and not self.oracle.tight_pool(request):
                self.statistics.denied.add(outcome)


def _read(reader: Callable[[], R]) -> R:
    try:
        return reader()
    except (CheckError, MemoryError):
        raise
    except Exception as error:
        raise CheckError(f"cannot read the scheduler's state: {one_line(error)}") from error
