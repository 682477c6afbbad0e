"""The command line's arguments. The work, and torch with it, is imported only once it is needed."""

import math
import secrets
import sys
import traceback
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kvcheck.configuration import Options
from kvcheck.errors import CheckError
from kvoracle import Variant

DEFAULT_SECONDS = 30.0
MAX_PAGE_SIZE = 4096


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


class LayerName(StrEnum):
    ALLOCATOR = "allocator"
    CACHE = "cache"


app = typer.Typer(
    help="Finds ownership bugs and hidden host syncs in hybrid KV-cache allocators.\n\n"
    "Exit status: 0 no finding, 1 findings, 2 could not check.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

TargetArgument = Annotated[
    str,
    typer.Argument(
        metavar="[TARGET]",
        help="builtin, sglang, sglang==VERSION, the path of an SGLang wheel or checkout, "
        "or package.module:factory.",
    ),
]
DeviceOption = Annotated[
    Device, typer.Option(case_sensitive=False, help="cpu emulates a GPU and predicts its syncs.")
]
TargetOptions = Annotated[
    list[str] | None,
    typer.Option("-o", "--option", metavar="NAME=VALUE", help="An option of the target."),
]
JsonOption = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Also write the report as JSON.")
]
WasteOption = Annotated[
    bool, typer.Option("--fail-on-waste", help="Exit 1 for waste too, as builtin always does.")
]
HangOption = Annotated[
    float, typer.Option(min=0.1, metavar="S", help="A call that takes longer is a hang.")
]


@app.command()
def run(
    target: TargetArgument = "builtin",
    layer: Annotated[LayerName | None, typer.Option(case_sensitive=False)] = None,
    variant: Annotated[Variant | None, typer.Option(case_sensitive=False)] = None,
    page_size: Annotated[list[int] | None, typer.Option(metavar="N", help="Repeatable.")] = None,
    seconds: Annotated[
        float | None, typer.Option(metavar="S", help="Search this long (30 unless given).")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Or this many steps: a seed then repeats.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Random unless given.")] = None,
    device: DeviceOption = Device.CPU,
    option: TargetOptions = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For traces.")] = Path("kvcheck-out"),
    json_path: JsonOption = None,
    fail_on_waste: WasteOption = False,
    hang_seconds: HangOption = 20.0,
) -> int:
    """Search a target for faults, in every layer, variant and page size unless some are chosen."""
    if seconds is not None and steps is not None:
        raise CheckError("give --seconds or --steps, not both")
    for name, value in (("--seconds", seconds), ("--steps", steps)):
        if value is not None and not value > 0:
            raise CheckError(f"{name} must be above 0, not {value:g}")
    if seed is not None and seed < 0:
        raise CheckError(f"--seed must be 0 or more, not {seed}")
    for size in page_size or ():
        if not 1 <= size <= MAX_PAGE_SIZE:
            raise CheckError(f"--page-size must be from 1 to {MAX_PAGE_SIZE}, not {size}")
    options = _parse_options(option)

    from kvcheck import actions

    return actions.run(
        actions.Invocation(target, device.value, json_path, fail_on_waste, hang_seconds),
        actions.Selection(layer and layer.value, variant, tuple(page_size or ()), options),
        actions.Budget(seconds or (math.inf if steps else DEFAULT_SECONDS), steps or math.inf),
        secrets.randbelow(10**6) if seed is None else seed,
        out,
    )


@app.command()
def replay(
    trace: Annotated[Path, typer.Argument(metavar="TRACE")],
    target: TargetArgument = "builtin",
    device: DeviceOption = Device.CPU,
    option: TargetOptions = None,
    json_path: JsonOption = None,
    fail_on_waste: WasteOption = False,
    hang_seconds: HangOption = 20.0,
) -> int:
    """Run a trace on any target. It ends as PASSED, FAILED or DIVERGED."""
    from kvcheck.trace import read_trace

    trace_file, options = read_trace(trace), _parse_options(option)

    from kvcheck import actions

    invocation = actions.Invocation(target, device.value, json_path, fail_on_waste, hang_seconds)
    return actions.replay(invocation, trace, trace_file, options)


def main() -> None:
    try:
        status = app(args=sys.argv[1:] or ["--help"], prog_name="kvcheck", standalone_mode=False)
    except CheckError as error:
        status = _complain(str(error))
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


def _parse_options(texts: list[str] | None) -> Options:
    options: dict[str, str] = {}
    for text in texts or ():
        name, _, value = map(str.strip, text.partition("="))
        if not name or not value:
            raise CheckError(f"-o takes NAME=VALUE, not {text!r}")
        if options.setdefault(name, value) != value:
            raise CheckError(f"option {name} is given twice")
    return tuple(options.items())
