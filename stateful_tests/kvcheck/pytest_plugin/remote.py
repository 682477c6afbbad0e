"""What a suite's own process does. Only plain data comes in or out, so pytest loads no torch."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvcheck.drivers.budget import Budget, weight_of
from kvcheck.drivers.run import Run
from kvcheck.output import text
from kvcheck.output.json_report import report_as_json
from kvcheck.pytest_plugin.declaration import Part, Suite
from kvcheck.search.aim.corpus import write_corpus
from kvcheck.search.base.fitness import check_nothing_lost
from kvcheck.search.base.verdict import excuse_old_findings
from kvcheck.search.change.causes import merge_by_cause
from kvcheck.search.plan import Plan
from kvcheck.search.remembered import RememberedFailures
from kvcheck.search.trace_folder import trace_file
from kvcheck.search.worker import Worker
from kvcheck.settings.declaration import DEFAULT_OUT, Settings
from kvcheck.settings.planning import plan_of, with_change
from kvcheck.settings.project import Defaults, find_defaults, read_values
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import Variant

_LEAST_STEPS = 200  # Enough to allocate and to release, in any part.


def list_parts(suite: Suite) -> list[Part]:
    plan = _plan(_settings(suite))
    check_nothing_lost(plan)
    with Worker(plan.target) as worker:
        configurations = worker.run(LoadedTarget.configurations, plan.selection)
    shares: Counter[tuple[str, str, int]] = Counter()
    for each in configurations:
        shares[each.layer, each.variant.value, each.page_size] += weight_of(each)
    page_sizes = Counter(shape[:2] for shape in shares)
    return [Part(*s, share / shares.total(), 1 / page_sizes[s[:2]]) for s, share in shares.items()]


def search_part(suite: Suite, part: Part, test_name: str) -> tuple[str, bool, dict[str, Any]]:
    """What to print, whether it failed, and plain data for the controller."""
    settings, remembered = _settings(suite), RememberedFailures(Path(), test_name)
    plan = _plan(settings)
    selection = plan.selection._replace(
        layer=part.layer, variant=Variant(part.variant), page_sizes=(part.page_size,)
    )
    steps = max(_LEAST_STEPS, round(plan.budget.steps * part.share, 0))
    budget = Budget(plan.budget.seconds * part.share, steps, plan.budget.work * part.share_of_work)
    report = replace(
        plan, selection=selection, budget=budget, replay_first=remembered.traces()
    ).carry_out()
    excuse_old_findings(plan, report)
    remembered.update(report)
    merge_by_cause(report)
    if plan.corpus is not None:
        write_corpus(plan.corpus, report.statistics.corpus)

    out, traces = settings.out or DEFAULT_OUT, {}
    for finding in report.findings:
        name, traces[name] = trace_file(finding.failure, report.target)
        finding.trace_path = out / name
    lines = [
        text.format_findings(report) + text.format_verdict(report),
        *text.format_cautions(report),
    ]
    lines += filter(None, [report.error, "" if report.failed else text.format_unexercised(report)])
    outcome = {
        "traces": traces,
        "out": str(out),
        "changes": report_as_json(report)["changes"],
        "due": [text.printable(text.stale_line(entry)) for entry in report.baseline.in_scope],
        "fired": [text.printable(text.stale_line(entry)) for entry in report.baseline.fired],
    }
    return text.printable("\n".join(lines)), report.exit_status != 0, outcome


def _plan(settings: Settings) -> Plan:
    """With the change from the first, since the lines that run on import run only once."""
    return with_change(plan_of(settings, Run()), settings)


def _settings(suite: Suite) -> Settings:
    flags = Settings(**read_values(suite.flags, Path(), "--kvcheck-"))
    declared = Defaults(values=read_values(suite.settings, Path(), "kvcheck.suite: "))
    return find_defaults().fill(declared.fill(flags, finds_baseline=False))
