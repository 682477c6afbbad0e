"""A scheduler trace as the body of a test. Its harness is the clients and the model."""

from itertools import groupby

from kvcheck.errors import CheckError
from kvcheck.lockstep import regression
from kvcheck.lockstep.regression import TestPart, arguments, spelled
from kvcheck.model.trace import Trace
from kvoracle import Feature
from kvoracle.commands import Command
from kvoracle.scheduler import commands as c

_UNSEEN = "contract.", "sync.", "refusal.", "crash.out_of_bounds"


def write_test(trace: Trace, shows: str) -> TestPart:
    regression.require(trace.setup.geometry, {Feature.OVERLAP, Feature.PRIORITY}, shows, _UNSEEN)
    lines = []
    for command, same in groupby(trace.steps):
        times = len(list(same))
        is_step = isinstance(command, c.Step)
        lines += [f"engine.step({times})"] if is_step else [f"engine.{_call(command)}"] * times
    # Another fault's trace may hold a stall too, which its mending would leave.
    lines.append(f"engine.run(all_must_end={not shows or shows.startswith('stall.')})")
    return TestPart(regression.template(__package__, "clients"), lines)


def _call(command: Command) -> str:
    if isinstance(command, c.Abort):
        return f"abort({command.request!r})"
    if isinstance(command, c.Pause):
        return f"pause({command.mode.value!r})"
    if not isinstance(command, c.Submit | c.Follow):
        return f"{command.verb}()"
    if command.extra is not c.Extra.NONE:
        raise CheckError(f"a request for {command.extra} does not export: use kvcheck replay")
    prompt = spelled(command.prompt)
    if isinstance(command, c.Follow):
        prompt = f"engine.transcript({command.earlier!r}) + {prompt}"
    options = {"stop_after": command.stop, "priority": command.priority, "salt": command.salt}
    options["ignore_eos"] = command.eos is c.EndOfSequence.IGNORED
    options["whole"] = command.output is c.Delivery.WHOLE
    given = arguments(max_tokens=command.new, **{n: v for n, v in options.items() if v})
    return f"submit({command.request!r}, {prompt}, {given})"
