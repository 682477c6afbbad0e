"""A cache trace as the body of a test. The engine's harness has a method for each command."""

from kvcheck.errors import CheckError
from kvcheck.lockstep import regression
from kvcheck.lockstep.regression import TestPart, spelled
from kvcheck.model.trace import Trace
from kvoracle import Feature
from kvoracle.cache.commands import Preallocate
from kvoracle.commands import Command

_UNSEEN = (
    "contract.",
    "sync.",
    "refusal.",
    "crash.out_of_bounds",
    "match.short",
    "insert.",
    "evict.short",
)


def write_test(trace: Trace, shows: str) -> TestPart:
    regression.require(trace.setup.geometry, {Feature.BIGRAM}, shows, _UNSEEN)
    if any(isinstance(command, Preallocate) for command in trace.steps):
        raise CheckError("a preallocation does not export: use kvcheck replay")
    return TestPart("", [*(f"engine.{_call(command)}" for command in trace.steps), "engine.run()"])


def _call(command: Command) -> str:
    def spelling(name: str, value: object) -> str:
        if isinstance(value, tuple) and name in ("accepted", "prompt"):
            return spelled(value)
        return repr(dict(value) if isinstance(value, tuple) and name == "batch" else value)

    return f"{command.verb}({', '.join(spelling(*field) for field in vars(command).items())})"
