"""`kvcheck export`: a trace as a script that needs only the engine.

The engine is not run. An allocator trace runs on kvpool, so that the oracle can say what must hold
at its end, in terms of runs and counts that are the same for any engine. A test of a layer above
carries a small model of its own.
"""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name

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

_WIDTH = 96


def export_script(path: Path, file: TraceFile, target: str | None) -> str:
    setup, steps, shows = file.trace.setup, file.trace.steps, file.shows or ""
    if (write_script := layer_named(setup.layer).write_script) is None:
        return _regression_test(file, target)
    head, sound = _head(target, setup), LoadedTarget(load_target(DEFAULT, "cpu"))
    plain, _ = sound.adopt(Setup(setup.layer, setup.geometry))
    calls, helpers = write_script(sound.start(plain, watched=False), steps, shows)
    failures, divergence, _ = sound.replay(Trace(plain, steps))
    if divergence:
        raise CheckError(f"{path}:{file.step_lines[divergence.step - 1]}: {divergence.reason}")
    if any(failure.ends_sequence for failure in failures):
        raise CheckError(f"{path} fails on kvpool too, so its due end cannot be worked out")
    about = _docstring(shows, head.title)
    body = f"{head.construction}\n\n{calls}\n"
    used = _helpers(body, {**head.helpers, **helpers})
    return "\n\n\n".join([f"{about}\n\n{head.imports}", *used, body])


def _regression_test(file: TraceFile, target: str | None) -> str:
    setup, shows = file.trace.setup, file.shows or ""
    able = {engine.name: engine for engine in ENGINES if engine.test_part}
    engine = next((each for name, each in able.items() if name in (target or "").lower()), None)
    write_test = layer_named(setup.layer).write_test
    if not (engine and engine.test_part and engine.project and write_test):
        raise CheckError(f"to export a {setup.layer} trace, give {' or '.join(able)} as TARGET")
    calls, start = write_test(file.trace, shows), resolve_name(engine.test_part)(setup)
    body = "\n".join(_wrapped(line) for line in (*start.lines, *calls.lines))
    name = f"test_{shows.replace('.', '_') or 'sequence'}"
    parts = [_docstring(shows, engine.project.title), calls.harness, start.harness]
    parts += [f"def {name}():\n{body}"]
    parts += [f'if __name__ == "__main__":\n    {name}()\n    print("No fault showed.")']
    return "\n\n\n".join(part.strip() for part in parts if part) + "\n"


def _wrapped(line: str) -> str:
    """A long call gets a line for each keyword argument."""
    call = ast.parse(line).body[0]
    if len(line) <= _WIDTH or not (
        isinstance(call, ast.Assign) and isinstance(call.value, ast.Call)
    ):
        return f"    {line}"
    given = (ast.unparse(each) for each in (*call.value.args, *call.value.keywords))
    return (
        f"    {line.partition('(')[0]}(\n"
        + "".join(f"        {each},\n" for each in given)
        + "    )"
    )


def _docstring(shows: str, engine: str) -> str:
    title = f"{shows}: {PROPERTIES[shows].sentence}" if shows else "A sequence of calls."
    return f'"""{title}\n\nCalls {engine} directly, and fails while the fault is there.\n"""'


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
