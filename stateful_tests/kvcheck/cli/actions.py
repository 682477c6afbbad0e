"""What each command does once its arguments are read. Each returns the exit status."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvcheck.cli.debugger import debug
from kvcheck.cli.progress import progress_display
from kvcheck.drivers.explore import Explore
from kvcheck.drivers.run import Run
from kvcheck.drivers.soak import Soak
from kvcheck.errors import CheckError
from kvcheck.layers.trace_format import read_trace
from kvcheck.model.configuration import Configuration
from kvcheck.model.files import check_writable, write_text
from kvcheck.model.finding import Finding, Findings
from kvcheck.output import text
from kvcheck.output.calls import format_calls
from kvcheck.output.json_report import finding_as_json, report_as_json, write_json
from kvcheck.output.junit import format_junit
from kvcheck.output.page import write_page
from kvcheck.output.text import counted, printable
from kvcheck.search.aim.corpus import write_corpus
from kvcheck.search.base.fitness import check_nothing_lost
from kvcheck.search.base.verdict import excuse_old_findings
from kvcheck.search.baseline.update import accept_findings
from kvcheck.search.change.causes import merge_by_cause
from kvcheck.search.parallel import search_in_parallel
from kvcheck.search.plan import Plan
from kvcheck.search.report import Report, TargetInfo
from kvcheck.search.source import calls_by_step
from kvcheck.search.trace_folder import TraceFolder
from kvcheck.search.worker import Worker
from kvcheck.settings.declaration import DEFAULT_OUT, Settings
from kvcheck.settings.planning import plan_of, target_of, with_change
from kvcheck.targets.loaded import LoadedTarget
from kvoracle.properties import CrashDied, CrashHang


def search(settings: Settings, command: str) -> int:
    drivers = {"run": Run(), "soak": Soak(settings.depth), "explore": Explore(settings.depth)}
    plan, out = plan_of(settings, drivers[command]), settings.out or DEFAULT_OUT
    updated = settings.baseline if settings.update_baseline else None
    _check_outputs(settings, out / "any.trace", updated)
    plan = with_change(plan, settings)  # Before anything loads the target: its imports count too.
    check_nothing_lost(plan)
    traces = TraceFolder(out)
    # A budget that the user has given is spent in full.
    ends_when_red = plan.base is not None and math.isfinite(plan.budget.work) and updated is None
    report = _judged(replace(plan, ends_when_red=ends_when_red), settings, traces)
    if report.has_ended_early and not (report.failed or report.interrupted or report.error):
        report = _judged(plan, settings, traces)  # What had ended it has proved to be old.
    if plan.corpus is not None:
        write_corpus(plan.corpus, report.statistics.corpus)
    merge_by_cause(report)
    in_full = bool(settings.verbose)
    try:
        print(text.format_findings(report, in_full), end="", flush=True)
        if updated is not None:
            _update_baseline(updated, plan, report)
        print(text.format_summary(report, in_full), flush=True)
    finally:
        _write_reports(settings, report)
    if report.error is not None or (report.exit_status == 2 and not report.interrupted):
        lines_lacking = "some changed lines did not run, and --fail-on-unexecuted is set"
        raise CheckError(report.error or text.format_unexercised(report) or lines_lacking)
    return report.exit_status


def _judged(plan: Plan, settings: Settings, traces: TraceFolder) -> Report:
    with progress_display(plan.budget) as show:
        if (count := settings.jobs or 1) > 1:
            report = search_in_parallel(plan, count, traces, show)
        else:
            report = plan.carry_out(traces, show)
    excuse_old_findings(plan, report, traces)
    return report


def _update_baseline(path: Path, plan: Plan, report: Report) -> None:
    if report.interrupted:
        print(printable(f"Nothing was added to {path}, as the search was cut short."))
        return
    try:
        with Worker(plan.target) as worker:
            added = accept_findings(path, plan.baseline, report, worker)
    except CheckError as error:
        report.error = str(error)
        return
    print(printable(f"Added to {path}: {counted(added, 'finding')}"))
    if any(finding.found_after > report.statistics.seconds / 2 for finding in report.accepted):
        print("Some came in the search's second half, so more may be left: search for longer.")


def replay(settings: Settings, path: Path, debugs: bool = False) -> int:
    file, target = read_trace(path), target_of(settings)
    _check_outputs(settings)
    report = Report(target.name, target.device)
    statistics = report.statistics
    with Worker(target) as worker:
        setup, dropped = worker.run(
            LoadedTarget.adopt, file.trace.setup, settings.selection().options
        )
        began = time.monotonic()
        outcome = worker.replay(trace := replace(file.trace, setup=setup))
        statistics.seconds = time.monotonic() - began
        shape = setup.layer, setup.geometry.variant, setup.geometry.page_size
        statistics.steps_by_configuration[Configuration(*shape, setup.options)] = worker.step_count
        is_lost = any(isinstance(f.violation, CrashDied | CrashHang) for f in outcome.failures)
        if settings.verbose and not is_lost and not (outcome.divergence and not worker.step_count):
            print(format_calls(trace, worker.run(calls_by_step, trace)))
        waste_fails, details, root = worker.run(_about_target)  # Now that it has built an engine.
    statistics.details.update(details)
    report.info = TargetInfo(root=root)
    report.waste_fails = waste_fails or bool(settings.fail_on_waste)

    # A trace that was saved for one property is not failed by the waits and waste on the way.
    incidental = Findings()
    for failure in outcome.failures:
        counts = failure.ends_sequence or file.shows in (None, failure.violation.name)
        findings = report.all_findings if counts else incidental
        if not findings.covering(failure):
            findings.append(Finding(failure, trace_path=path))

    if debugs:
        debug(target, trace, next((finding.failure for finding in report.findings), None))

    notes = text.format_details(report, only=("caches", "core", "stand_ins"))
    notes += [f"Ignored, as {report.target} has no such option: {n}={v}" for n, v in dropped]
    notes += [
        f"Also seen, at step {len(f.trace.steps)}: {f.violation.name} in {f.operation}"
        for f in (finding.failure for finding in incidental)
    ]
    verdict, status = ("FAILED", 1) if report.failed else ("PASSED", 0)
    if outcome.divergence is not None and not report.failed:
        step, reason = outcome.divergence
        report.error = f"DIVERGED at step {step} ({path}:{file.step_lines[step - 1]}): {reason}"
        verdict, status = report.error, 2
    for finding in report.findings:
        print(text.format_finding(replace(finding, trace_path=None), report.target, report.device))
    print(printable("\n".join([*notes, verdict])), flush=True)
    _write_reports(
        settings,
        report,
        result=verdict.split()[0],
        diverged=outcome.divergence and outcome.divergence._asdict(),
        incidental=[finding_as_json(finding, report) for finding in incidental],
    )
    return status


def _check_outputs(settings: Settings, *more: Path | None) -> None:
    reports = settings.json, settings.junit, settings.html
    for path in filter(None, (*reports, *more)):
        check_writable(path)
    named = [p.resolve() for p in (*reports, settings.baseline) if p and not p.is_char_device()]
    if len(set(named)) < len(named):
        raise CheckError("the reports and the baseline each need a file of their own")


def _write_reports(settings: Settings, report: Report, **more: Any) -> None:
    """Each that can be written, whatever becomes of the others."""

    def write_html(path: Path) -> None:
        with Worker(target_of(settings)) as worker:
            write_page(path, report, worker)

    errors = []
    for path, write in (
        (settings.json, lambda path: write_json(path, report_as_json(report) | more)),
        (settings.junit, lambda path: write_text(path, format_junit(report))),
        (settings.html, write_html),
    ):
        try:
            if path is not None:
                write(path)
        except CheckError as error:
            errors.append(str(error))
    if errors:
        raise CheckError("; ".join(filter(None, [report.error, *errors])))


def _about_target(loaded: LoadedTarget) -> tuple[bool, dict[str, Any], Path | None]:
    return loaded.target.waste_fails, loaded.target.details(), loaded.target.root
