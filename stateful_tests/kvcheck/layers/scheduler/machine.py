"""The scheduler's state machine: its clients. Its invariants are in `kvcheck.lockstep.machine`."""

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from kvcheck.lockstep.machine import Call, LockstepMachine, calls, engine_settings, geometries
from kvcheck.model.configuration import Options
from kvoracle import Geometry
from kvoracle.scheduler import commands as c
from kvoracle.scheduler.state import SchedulerState


class SchedulerMachine(LockstepMachine):
    """Clients send what they like, and the engine's own loop runs between their commands."""

    oracle: SchedulerState

    @initialize(geometry=geometries(), settings=engine_settings())
    def build(self, geometry: Geometry, settings: Options) -> None:
        self.start(geometry, settings)

    @precondition(lambda self: not self.oracle.is_paused)
    @rule(call=calls(c.Submit, c.Follow, c.Turn))
    def submit(self, call: Call) -> None:
        self.make(call)

    @precondition(lambda self: self.oracle.open or self.oracle.unread or self.oracle.loads)
    @rule(times=st.integers(1, 6))
    def step(self, times: int) -> None:
        self.make(*[c.Step.verb] * times)

    @precondition(lambda self: self.oracle.requests)
    @rule(call=calls(c.Abort, c.AbortAll, c.Flush, c.Pause, c.Close))
    def interrupt(self, call: Call) -> None:
        self.make(call)

    @precondition(lambda self: self.oracle.awaited)
    @rule(call=calls(c.Land))
    def land(self, call: Call) -> None:
        self.make(call)

    @precondition(lambda self: self.oracle.is_copying)
    @rule(call=calls(c.CatchUp))
    def catch_up(self, call: Call) -> None:
        self.make(call)

    @precondition(lambda self: self.oracle.is_paused)
    @rule()
    def resume(self) -> None:
        self.make(c.Resume.verb)
