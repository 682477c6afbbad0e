"""`replay -v`: the engine's functions that each step calls."""

from collections import Counter

from kvcheck.layers.trace_format import format_steps
from kvcheck.lockstep.engine_calls import EngineCall
from kvcheck.model.trace import Trace
from kvcheck.output.text import printable

_DEEPEST = 6


def format_calls(trace: Trace, steps: list[list[EngineCall]]) -> str:
    """A function is listed once a step, where it is first called."""
    lines = []
    for number, (step, calls) in enumerate(zip(format_steps(trace), steps, strict=False), 1):
        lines.append(f"{number}. {step}")
        times = Counter(call.function for call in calls)
        for function, _, depth in calls:
            if depth <= _DEEPEST and (count := times.pop(function, 0)):
                where = str(function).partition(" in ")[0]
                repeats = f", {count} times" * (count > 1)
                lines.append(f"{'  ' * (depth + 2)}{function.function}  # {where}{repeats}")
    return printable("\n".join([*lines, ""]))
