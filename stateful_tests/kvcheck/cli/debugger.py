"""`replay --pdb`: the trace in this process, where pdb and `breakpoint()` have the terminal."""

import pdb
import sys
from collections.abc import Sequence
from types import FrameType

from kvcheck.lockstep.replay import replay
from kvcheck.lockstep.source_lines import is_engines
from kvcheck.model.failure import Failure
from kvcheck.model.trace import Trace
from kvcheck.search.worker import TargetSpec
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import Violation, properties
from kvoracle.subjects import SourceLine


def debug(target: TargetSpec, trace: Trace, failure: Failure | None) -> None:
    """Stops at the line that `failure` names, or else where its step enters the engine."""
    lockstep = LoadedTarget(load_target(target.name, target.device)).start(trace.setup)
    if failure is None:
        replay(lockstep, trace.steps)
        return
    *before, last = failure.trace.steps
    replay(lockstep, before)
    print(f"Step {len(before) + 1} fails: {failure.violation}", flush=True)
    if isinstance(failure.violation, properties.CrashException):
        if (error := _raised(replay(lockstep, [last]).failures)) is not None:
            pdb.post_mortem(error.__traceback__)
        return
    lines = (row.subject.line for row in failure.violation.differences)
    debugger = _Debugger(next(filter(None, lines), None))
    try:
        debugger.set_trace()
        replay(lockstep, [last])
    finally:
        sys.settrace(None)


def _raised(failures: Sequence[Failure]) -> BaseException | None:
    error: BaseException | None = failures[-1].violation if failures else None
    while isinstance(error, Violation):
        error = error.__cause__
    return error


class _Debugger(pdb.Pdb):
    """Steps over all but the engine's own code."""

    def __init__(self, first_stop: SourceLine | None) -> None:
        super().__init__()
        self._first_stop = first_stop

    def stop_here(self, frame: FrameType) -> bool:
        return is_engines(frame) and super().stop_here(frame)

    def user_call(self, frame: FrameType, argument_list: None) -> None:
        if self._first_stop is None:
            super().user_call(frame, argument_list)

    def user_line(self, frame: FrameType) -> None:
        stop = self._first_stop
        if stop is None or (frame.f_code.co_filename, frame.f_lineno) == stop[:2]:
            self._first_stop = None
            super().user_line(frame)

    def user_return(self, frame: FrameType, return_value: object) -> None:
        if self._first_stop is None:
            super().user_return(frame, return_value)

    def user_exception(self, frame: FrameType, exc_info: object) -> None:
        if self._first_stop is None:
            super().user_exception(frame, exc_info)  # type: ignore[arg-type]

    def do_quit(self, arg: str) -> bool | None:
        """An exception here would pass for the engine's own."""
        self.clear_all_breaks()
        return self.do_continue(arg)

    do_q = do_exit = do_EOF = do_quit
