"""The commands. The work, and torch with it, is imported only once it is needed."""

import io
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

import typer

from kvcheck.cli.flags import settings_from, taking
from kvcheck.errors import CheckError, OutOfMemory
from kvcheck.model.files import check_writable, read_text, write_text
from kvcheck.settings.project import SIZES, TYPES, Defaults, find_defaults

app = typer.Typer(
    help="Finds ownership bugs and hidden host syncs in hybrid KV caches.\n\n"
    "Exit status: 0 no new finding, 1 findings, 2 could not check.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import distributions

        installed = next(iter(distributions(name="kvcheck")), None)
        print(f"kvcheck {installed.version if installed else '(not installed)'}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


TraceArgument = Annotated[Path, typer.Argument(metavar="TRACE")]
_REPORTS = "json", "junit", "html"


@app.command()
@taking(TYPES.keys() - SIZES)
def run(**given: Any) -> int:
    """Search a target for faults, in every layer, variant and page size unless some are chosen."""
    return _search("run", given, find_defaults())


@app.command()
@taking(TYPES)
def soak(**given: Any) -> int:
    """Search from a plain seed: quicker than run, with long histories and pools of any size."""
    return _search("soak", given, find_defaults())


@app.command()
@taking(TYPES.keys() - {"jobs"})
def explore(**given: Any) -> int:
    """Try every legal sequence in a small scope, breadth first."""
    return _search("explore", given, find_defaults().without("seconds", "steps", "jobs"))


@app.command()
@taking({"target", "device", "option", "fail_on_waste", "hang_seconds", "verbose", *_REPORTS})
def replay(
    trace: TraceArgument,
    pdb: Annotated[
        bool, typer.Option("--pdb", help="Stop in the engine at the step that fails.")
    ] = False,
    **given: Any,
) -> int:
    """Run a trace on any target. It ends as PASSED, FAILED or DIVERGED."""
    # A trace has its own options, and a search's reports must not be overwritten.
    settings = find_defaults().without("option", "verbose", *_REPORTS).fill(settings_from(given))

    from kvcheck.cli import actions

    return actions.replay(settings, trace, pdb)


@app.command()
def export(
    trace: TraceArgument,
    target: Annotated[
        str | None,
        typer.Argument(metavar="[TARGET]", help="Left out, the trace's options tell whose it is."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write it there, and not to stdout.")
    ] = None,
) -> int:
    """Write a trace as a test that calls the engine directly, without kvcheck."""
    from kvcheck.layers.trace_format import read_trace
    from kvcheck.output.export import export_script

    script = export_script(trace, read_trace(trace), target)
    if out is None:
        sys.stdout.write(script)
    elif out.exists() and out.samefile(trace):
        raise CheckError(f"--out would overwrite the trace {trace}")
    else:
        check_writable(out)
        write_text(out, script)
    return 0


@app.command()
def annotate(report: Annotated[Path, typer.Argument(metavar="JSON")]) -> int:
    """In a GitHub job: turn a --json report into annotations and the job's summary."""
    from kvcheck.output import github

    try:
        content = json.loads(read_text(report, "a report"))
        commands, summary = list(github.annotations(content)), github.summary(content)
    except (LookupError, TypeError, ValueError) as error:
        raise CheckError(f"{report} is not the JSON report of a search: {error!r}") from error
    print(*commands, sep="\n")
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):  # Each step has a file of its own.
        write_text(Path(path), summary)
    return 0


@app.command()
@taking({"seed", "device", "json"})
def selftest(
    fault: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this one, shown in full.")
    ] = None,
    steps: Annotated[
        int, typer.Option(min=1, metavar="N", help="A fault that lasts this long has survived.")
    ] = 60_000,
    **given: Any,
) -> int:
    """Plant each known fault in kvpool, and expect the search to catch it."""
    settings = settings_from(given | {"steps": steps})

    from kvcheck.selftest.trial import run_trials

    return run_trials(fault or [], settings)


def _search(command: str, given: dict[str, Any], defaults: Defaults) -> int:
    settings = defaults.fill(settings_from(given))
    settings.selection()  # Bad usage is told before the seconds that torch takes to load.

    from kvcheck.cli import actions

    return actions.search(settings, command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A target's text may not suit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled CI job is a Ctrl-C.
    try:
        status = app(args=sys.argv[1:] or ["--help"], prog_name="kvcheck", standalone_mode=False)
    except CheckError as error:
        status = _complain(str(error))
    except MemoryError:
        status = _complain(str(OutOfMemory()))
    except (KeyboardInterrupt, typer.Abort):
        status = _complain("interrupted")
    except Exception as error:
        # Typer's usage errors come from click or from its own copy of click, by release.
        if hasattr(error, "format_message"):
            status = _complain(" ".join(error.format_message().split()))
        else:
            traceback.print_exc()
            status = _complain(f"a fault in kvcheck itself: {error!r}")
    sys.exit(_complain("interrupted") if status == 130 else status)


def _complain(message: str) -> int:
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    print(f"kvcheck: {shown}", file=sys.stderr)
    return 2
