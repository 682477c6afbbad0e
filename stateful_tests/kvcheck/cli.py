"""The commands. The work, and torch with it, is imported only once it is needed."""

import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from kvcheck.arguments import (
    DepthOption,
    Device,
    DeviceOption,
    FeatureOption,
    HangOption,
    JsonOption,
    LayerOption,
    OutOption,
    PageSizes,
    PagesOption,
    SearchArguments,
    SecondsOption,
    SeedOption,
    StepsOption,
    SwaPagesOption,
    TargetArgument,
    TargetOptions,
    VariantOption,
    WasteOption,
    WindowOption,
    choose_seed,
    parse_options,
)
from kvcheck.errors import CheckError

app = typer.Typer(
    help="Finds ownership bugs and hidden host syncs in hybrid KV caches.\n\n"
    "Exit status: 0 no finding, 1 findings, 2 could not check.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def run(
    target: TargetArgument = "builtin",
    layer: LayerOption = None,
    variant: VariantOption = None,
    page_size: PageSizes = None,
    feature: FeatureOption = None,
    seconds: SecondsOption = None,
    steps: StepsOption = None,
    seed: SeedOption = None,
    device: DeviceOption = Device.CPU,
    option: TargetOptions = None,
    out: OutOption = Path("kvcheck-out"),
    json_path: JsonOption = None,
    fail_on_waste: WasteOption = False,
    hang_seconds: HangOption = 20.0,
) -> int:
    """Search a target for faults, in every layer, variant and page size unless some are chosen."""
    return _search("run", SearchArguments(**locals()))


@app.command()
def soak(
    target: TargetArgument = "builtin",
    layer: LayerOption = None,
    variant: VariantOption = None,
    page_size: PageSizes = None,
    feature: FeatureOption = None,
    pages: PagesOption = None,
    swa_pages: SwaPagesOption = None,
    window: WindowOption = None,
    depth: DepthOption = None,
    seconds: SecondsOption = None,
    steps: StepsOption = None,
    seed: SeedOption = None,
    device: DeviceOption = Device.CPU,
    option: TargetOptions = None,
    out: OutOption = Path("kvcheck-out"),
    json_path: JsonOption = None,
    fail_on_waste: WasteOption = False,
    hang_seconds: HangOption = 20.0,
) -> int:
    """Search from a plain seed: quicker than run, with long histories and pools of any size."""
    return _search("soak", SearchArguments(**locals()))


@app.command()
def explore(
    target: TargetArgument = "builtin",
    layer: LayerOption = None,
    variant: VariantOption = None,
    page_size: PageSizes = None,
    feature: FeatureOption = None,
    pages: PagesOption = None,
    swa_pages: SwaPagesOption = None,
    window: WindowOption = None,
    depth: DepthOption = None,
    seconds: SecondsOption = None,
    steps: StepsOption = None,
    seed: SeedOption = None,
    device: DeviceOption = Device.CPU,
    option: TargetOptions = None,
    out: OutOption = Path("kvcheck-out"),
    json_path: JsonOption = None,
    fail_on_waste: WasteOption = False,
    hang_seconds: HangOption = 20.0,
) -> int:
    """Try every legal sequence in a small scope, breadth first."""
    return _search("explore", SearchArguments(**locals()))


@app.command()
def selftest(
    fault: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this one, shown in full.")
    ] = None,
    seed: SeedOption = None,
    steps: Annotated[
        int, typer.Option(min=1, metavar="N", help="A fault that lasts this long has survived.")
    ] = 60_000,
    device: DeviceOption = Device.CPU,
    json_path: JsonOption = None,
) -> int:
    """Plant each known fault in kvpool, and expect the search to catch it."""
    chosen_seed = choose_seed(seed)

    from kvcheck.selftest.trial import run_trials

    return run_trials(fault or [], chosen_seed, steps, device.value, json_path)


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

    trace_file, options = read_trace(trace), parse_options(option)

    from kvcheck import actions

    invocation = actions.Invocation(target, device.value, json_path, fail_on_waste, hang_seconds)
    return actions.replay(invocation, trace, trace_file, options)


def _search(command: str, arguments: SearchArguments) -> int:
    budget, seed = arguments.budget(unbounded=command == "explore"), choose_seed(arguments.seed)
    selection = arguments.selection()

    from kvcheck import actions
    from kvcheck.drivers import explore, hunt, soak

    depth = arguments.depth
    drivers = {"run": hunt.Hunt(), "soak": soak.Soak(depth), "explore": explore.Explore(depth)}
    invocation = actions.Invocation(
        arguments.target,
        arguments.device.value,
        arguments.json_path,
        arguments.fail_on_waste,
        arguments.hang_seconds,
    )
    return actions.search(invocation, drivers[command], selection, budget, seed, arguments.out)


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
