"""`kvcheck export`: an allocator trace as a script that needs only the engine.

The engine is not run. The trace runs on kvpool, so that the oracle can say what must hold at its
end, in terms of runs and counts that are the same for any engine.
"""

import re
import sys
from pathlib import Path

from kvcheck.bench import Bench
from kvcheck.errors import CheckError
from kvcheck.export import demands, engines
from kvcheck.export.calls import CallWriter
from kvcheck.export.helpers import HELPERS
from kvcheck.files import check_writable, write_text
from kvcheck.syntax import format_command
from kvcheck.targets import load_target
from kvcheck.trace import TraceFile
from kvoracle import Illegal
from kvoracle.properties import PROPERTIES

_SEEN_BY_KVCHECK_ALONE = ("contract.", "sync.needless_settle", "refusal.launched")


def export_script(path: Path, file: TraceFile, target: str | None, out: Path | None) -> None:
    setup, shows = file.trace.setup, file.shows or ""
    if setup.layer != "allocator":
        raise CheckError(f"{path} is of the {setup.layer} layer, and only allocator traces export")
    if shows.startswith(_SEEN_BY_KVCHECK_ALONE):
        raise CheckError(f"a plain script cannot observe {shows}: use kvcheck replay")
    if out is not None:
        check_writable(out)
        if out.exists() and out.samefile(path):
            raise CheckError(f"--out would overwrite the trace {path}")
    engine = engines.choose(target, setup)
    body = f"{engine.construction}\n\n{_steps(path, file)}"
    title = f"{shows}: {PROPERTIES[shows].sentence}" if shows else "A sequence of allocator calls."
    about = f'"""{title}\n\nCalls {engine.name} directly, and fails while the fault is there.\n"""'
    head = f"{about}\n\n{engine.imports}"
    script = "\n\n\n".join([head, *_helpers(body, engine.helpers | HELPERS), body]) + "\n"
    if out is None:
        sys.stdout.write(script)
    else:
        write_text(out, script)


def _steps(path: Path, file: TraceFile) -> str:
    bench, shows = Bench(load_target("builtin", "cpu")), file.shows or ""
    setup = file.trace.setup
    lockstep = bench.start(bench.adopt(type(setup)(setup.layer, setup.geometry))[0], watched=False)
    state = lockstep.oracle  # type: ignore[attr-defined]
    writer, lines = CallWriter(state), list[str]()
    for number, command in enumerate(file.trace.steps, 1):
        try:
            if getattr(command, "breaks", ""):
                raise Illegal("a step that breaks a contract does not export")
            lockstep.check(command)
        except Illegal as illegal:
            raise CheckError(f"{path}:{file.step_lines[number - 1]}: {illegal}") from None
        is_last = number == len(file.trace.steps)
        lines.append(f"# {number}. {format_command(command)}")
        if is_last:
            before, after = demands.around_last_step(writer, command, shows)
            lines += [*before, *writer.write(command, shows), "", *after]
        else:
            lines += writer.write(command)
        lockstep.step(command, lockstep.situation(command))
        if lockstep.ended:
            raise CheckError(f"{path} fails on kvpool too, so its due end cannot be worked out")
    if not shows.startswith(("sync.", "crash.")):
        lines += demands.at_the_end(writer)
    return "\n".join([*lines, 'print("No fault showed.")'])


def _helpers(body: str, helpers: dict[str, str]) -> list[str]:
    """Those that it uses. A helper may use those after it."""
    used: list[str] = []
    for name, source in helpers.items():
        if re.search(rf"(?<![.\w]){name}\(", "\n".join([body, *used])):
            used.append(source)
    return used[::-1]
