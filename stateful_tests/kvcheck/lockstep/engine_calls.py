"""Which of the engine's functions each step calls. It is slow, so it is for replays alone."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from kvcheck.lockstep.monitor import Monitor
from kvcheck.lockstep.source_lines import is_engines, line_of
from kvcheck.lockstep.step import Lockstep
from kvoracle.subjects import SourceLine


class EngineCall(NamedTuple):
    function: SourceLine  # At its first line.
    caller: SourceLine | None  # None where kvcheck has called it.
    depth: int


@contextmanager
def engine_calls(lockstep: Lockstep) -> Iterator[list[list[EngineCall]]]:
    """For each step, in order. What kvcheck calls to read the state is left out."""
    steps: list[list[EngineCall]] = []

    def note(frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if event != "call" or not lockstep.monitor.is_calling or not _counts(frame):
            return
        callers = [each for each in _callers(frame) if _counts(each)]
        function = SourceLine(code.co_filename, code.co_firstlineno, code.co_qualname)
        caller = line_of(callers[0]) if callers else None
        steps.extend([] for _ in range(len(lockstep.steps) - len(steps)))
        steps[-1].append(EngineCall(function, caller, len(callers)))

    earlier = sys.getprofile()
    sys.setprofile(note)
    try:
        yield steps
    finally:
        sys.setprofile(earlier)
        steps.extend([] for _ in range(len(lockstep.steps) - len(steps)))


def _counts(frame: FrameType) -> bool:
    """Not lambdas, comprehensions, modules, or the methods that dataclasses generate."""
    code = frame.f_code
    return (
        is_engines(frame)
        and not code.co_name.startswith("<")
        and not code.co_filename.startswith("<")
    )


def _callers(frame: FrameType) -> Iterator[FrameType]:
    """Up to kvcheck's call into the engine."""
    while frame.f_back is not None and frame.f_back.f_code is not Monitor.call.__code__:
        yield (frame := frame.f_back)
