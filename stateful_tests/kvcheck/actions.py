"""What each command does once its arguments are read. Each returns the exit status."""

import json
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kvcheck.bench import Bench
from kvcheck.budget import Budget
from kvcheck.configuration import Configuration, Options, Selection
from kvcheck.display import (
    format_details,
    format_finding,
    format_findings,
    format_summary,
    printable,
)
from kvcheck.drivers import replay as replaying
from kvcheck.drivers.base import Driver
from kvcheck.errors import CheckError
from kvcheck.files import check_writable, write_text
from kvcheck.findings import Finding
from kvcheck.progress import progress_display
from kvcheck.report import Report, finding_as_json
from kvcheck.search import Search
from kvcheck.trace import TraceFile
from kvcheck.worker import TargetLost, Worker


class Invocation(NamedTuple):
    """The arguments that every command has."""

    target: str
    device: str
    json_path: Path | None
    fail_on_waste: bool
    hang_seconds: float

    def start(self) -> tuple[Worker, Report]:
        if self.json_path is not None:
            check_writable(self.json_path)
        worker = Worker(self.target, self.device, self.hang_seconds)
        return worker, Report(self.target, self.device, waste_fails=self.fail_on_waste)

    def write_json(self, report: Report, **more: Any) -> None:
        if self.json_path is not None:
            write_text(self.json_path, json.dumps(report.as_json() | more, indent=1) + "\n")


def search(
    invocation: Invocation,
    driver: Driver,
    selection: Selection,
    budget: Budget,
    seed: int,
    out: Path,
) -> int:
    """`run`, `soak` and `explore`."""
    check_writable(out / "any.trace")
    worker, report = invocation.start()
    report.seed = seed
    search = Search(worker, report, out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled CI job is a Ctrl-C.
    error = None
    try:
        with worker, progress_display(search, report, budget) as worker.on_tick:
            search.run(driver, selection, budget, seed)
    except KeyboardInterrupt:
        report.interrupted = True
    except CheckError as stopped:
        if not report.findings:
            raise
        report.interrupted, error = True, stopped
    invocation.write_json(report)
    print(format_findings(report) + format_summary(report))
    if error is not None:
        raise error
    return 1 if report.failed else 2 if report.interrupted else 0


def replay(invocation: Invocation, path: Path, file: TraceFile, options: Options) -> int:
    worker, report = invocation.start()
    with worker:
        setup, dropped = worker.run(Bench.adopt, file.trace.setup, options)
        waste_fails, report.details = worker.run(_about_target)
        report.waste_fails |= waste_fails
        began = time.monotonic()
        try:
            outcome = worker.run(replaying.replay, replace(file.trace, setup=setup))
            _, report.details = worker.run(_about_target)  # Now with what it has built.
        except TargetLost as lost:
            outcome = replaying.Replay([lost.failure])
        report.seconds = time.monotonic() - began
        shape = setup.layer, setup.geometry.variant, setup.geometry.page_size
        report.steps_by_configuration = {Configuration(*shape, setup.options): worker.step_count}

    # A trace that was saved for one property is not failed by the waits and waste on the way.
    incidental: list[Finding] = []
    for failure in outcome.failures:
        counts = failure.ends_sequence or file.shows in (None, failure.violation.name)
        findings = report.findings if counts else incidental
        if not any(finding.covers(failure) for finding in findings):
            findings.append(Finding(failure, trace_path=path))

    notes = format_details(report, only=("caches", "core"))
    notes += [f"Ignored, as {report.target} has no such option: {n}={v}" for n, v in dropped]
    notes += [
        f"Also seen, at step {len(f.trace.steps)}: {f.violation.name} in {f.operation}"
        for f in (finding.failure for finding in incidental)
    ]
    if report.failed:
        verdict, status = "FAILED", 1
    elif outcome.divergence is not None:
        step, reason = outcome.divergence
        verdict, status = (
            f"DIVERGED at step {step} ({path}:{file.step_lines[step - 1]}): {reason}",
            2,
        )
    else:
        verdict, status = "PASSED", 0
    invocation.write_json(
        report,
        result=verdict.split()[0],
        diverged=outcome.divergence and outcome.divergence._asdict(),
        incidental=[finding_as_json(finding) for finding in incidental],
    )
    for finding in report.sorted_findings():
        print(format_finding(replace(finding, trace_path=None), report.target, report.device))
    print(printable("\n".join([*notes, verdict])))
    return status


def _about_target(bench: Bench) -> tuple[bool, dict[str, Any]]:
    return bench.target.waste_fails, bench.target.details()
