"""`kvcheck export`: a trace as a script that needs only the engine.

The engine is not run. The trace runs on kvpool, so that the oracle can say what must hold at its
end, in terms of runs and counts that are the same for any engine.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from kvcheck.errors import CheckError
from kvcheck.layers import layer_named
from kvcheck.layers.trace_format import TraceFile
from kvcheck.model.configuration import Setup
from kvcheck.model.trace import Trace
from kvcheck.targets import DEFAULT, ENGINES, USERS_TARGET, load_target
from kvcheck.targets.loaded import LoadedTarget
from kvcheck.targets.registration import ScriptHead
from kvcheck.targets.user import script as users_script
from kvoracle.properties import PROPERTIES


def export_script(path: Path, file: TraceFile, target: str | None) -> str:
    setup, steps, shows = file.trace.setup, file.trace.steps, file.shows or ""
    if (write_script := layer_named(setup.layer).write_script) is None:
        raise CheckError(f"{path} is of the {setup.layer} layer, whose traces do not export")
    head, sound = _head(target, setup), LoadedTarget(load_target(DEFAULT, "cpu"))
    plain, _ = sound.adopt(Setup(setup.layer, setup.geometry))
    calls, helpers = write_script(sound.start(plain, watched=False), steps, shows)
    failures, divergence, _ = sound.replay(Trace(plain, steps))
    if divergence:
        raise CheckError(f"{path}:{file.step_lines[divergence.step - 1]}: {divergence.reason}")
    if any(failure.ends_sequence for failure in failures):
        raise CheckError(f"{path} fails on kvpool too, so its due end cannot be worked out")
    title = f"{shows}: {PROPERTIES[shows].sentence}" if shows else "A sequence of calls."
    about = f'"""{title}\n\nCalls {head.title} directly, and fails while the fault is there.\n"""'
    body = f"{head.construction}\n\n{calls}\n"
    used = _helpers(body, {**head.helpers, **helpers})
    return "\n\n\n".join([f"{about}\n\n{head.imports}", *used, body])


def _head(target: str | None, setup: Setup) -> ScriptHead:
    """A trace cannot name code, but its options tell the engines that kvcheck knows apart."""
    heads = {engine.name: engine.script_head for engine in ENGINES if engine.script_head}
    if target is None:
        target = next((e.name for e in ENGINES[::-1] if e.own_option in dict(setup.options)), None)
    if target is None:
        raise CheckError("the trace does not tell whose it is: give a TARGET after it")
    if USERS_TARGET.fullmatch(target := target.strip()):
        head = users_script.script_head(target, setup)
    else:  # One script serves every release and checkout, so the name need only be in there.
        head = next((write(setup) for name, write in heads.items() if name in target.lower()), None)
    if head is None:
        known = ", ".join(heads)
        raise CheckError(f"cannot export for {target!r}: name {known} or package.module:factory")
    return head


def _helpers(body: str, helpers: Mapping[str, str]) -> list[str]:
    """Those that it uses. A helper may use those after it."""
    used: list[str] = []
    for name, source in helpers.items():
        if re.search(rf"(?<![.\w]){name}\(", "\n".join([body, *used])):
            used.append(source)
    return used[::-1]
