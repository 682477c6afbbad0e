"""A report as JSON. Users script against the keys, so more may come but none may change."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvcheck.model.files import write_text
from kvcheck.model.finding import Finding
from kvcheck.search.report import Report
from kvoracle.properties import Difference
from kvoracle.subjects import SourceLine

FORMAT = 1
Json = dict[str, Any]


def write_json(path: Path, content: Json) -> None:
    write_text(path, json.dumps({"format": FORMAT} | content, indent=1) + "\n")


def report_as_json(report: Report) -> Json:
    statistics, baseline = report.statistics, report.baseline
    return {
        "target": report.target,
        "device": report.device,
        "seed": report.seed,
        "steps": statistics.steps,
        "seconds": round(statistics.seconds, 2),
        "findings": [finding_as_json(finding, report) for finding in report.findings],
        "interrupted": report.interrupted,
        **{name: value for name, value in vars(statistics).items() if type(value) is int},
        "watched_steps": statistics.steps - statistics.unwatched_steps,
        "situations": statistics.hard_cases,
        "configurations": [
            {
                "layer": configuration.layer,
                "variant": configuration.variant,
                "page_size": configuration.page_size,
                "options": dict(configuration.options),
                "features": configuration.features,
                "breaks_contracts": configuration.breaks_contracts,
                "steps": steps,
            }
            for configuration, steps in statistics.steps_by_configuration.items()
        ],
        "not_checked": unchecked_operations(report),
        "not_exercised": report.unexercised(),
        "error": report.error,
        "left_out": _left_out(report),
        "target_details": statistics.details,
        "seeds": report.seeds,
        "baseline": baseline.path and str(baseline.path),
        "accepted": [finding_as_json(finding, report) for finding in report.accepted],
        "stale": [entry.as_json() for entry in baseline.stale],
        "base": report.base,
        "also_in_base": [finding_as_json(finding, report) for finding in report.also_in_base],
        "changes": _changes(report),
        **_explored(report),
    }


def finding_as_json(finding: Finding, report: Report) -> Json:
    failure = finding.failure
    violation, setup = failure.violation, failure.trace.setup
    return {
        "property": violation.name,
        "category": violation.category,
        "operation": failure.operation,
        "layer": setup.layer,
        "variant": setup.geometry.variant,
        "page_size": setup.geometry.page_size,
        "steps": finding.length,
        "trace": finding.trace_path and str(finding.trace_path),
        "page_sizes": sorted(finding.page_sizes),
        "options": setup.all_options,
        "features": sorted(setup.geometry.features),
        "situation": sorted(failure.situation),
        "places": sorted(failure.places),
        "source": [_line(line, report) for line in finding.source],
        "used_to_pass": finding.used_to_pass,
        "commoner": finding.is_commoner,
        "merged": [finding_as_json(other, report) for other in finding.merged],
        "message": violation.sentence,
        "differences": list(map(_difference, violation.differences)),
    }


def unchecked_operations(report: Report) -> list[Json]:
    page_sizes = defaultdict(set)
    for each, operations in report.info.unchecked.items():
        for operation in operations:
            page_sizes[each.layer, each.variant, operation].add(each.page_size)
    return [
        {"layer": layer, "variant": variant, "operation": name, "page_sizes": sorted(sizes)}
        | {"lacked_by": "adapter" if layer in report.info.adapted_layers else "target"}
        for (layer, variant, name), sizes in sorted(page_sizes.items())
    ]


def _line(line: SourceLine, report: Report) -> Json:
    return {"file": report.relative(line.file), "line": line.number, "function": line.function}


def _changes(report: Report) -> Json | None:
    if (account := report.changes) is None:
        return None
    missed = [_line(line, report) | {"why": why} for line, why in account.missed.items()]
    return {"lines": account.lines, "executed": account.executed, "missed": missed}


def _difference(row: Difference) -> Json:
    subject = row.subject
    data = {name: getattr(subject, name) for name in ("tier", "pool", "page", "request")}
    data["position"] = subject.positions[0] if subject.positions else None
    return row._asdict() | {"subject": subject.text} | data


def _left_out(report: Report) -> list[Json]:
    page_sizes = defaultdict(set)
    for each, (verb, situation) in report.statistics.left_out:
        page_sizes[each.variant, verb, tuple(sorted(situation))].add(each.page_size)
    return [
        {"variant": variant, "command": verb, "situation": facts, "page_sizes": sorted(sizes)}
        for (variant, verb, facts), sizes in sorted(page_sizes.items())
    ]


def _explored(report: Report) -> Json:
    scopes = [
        {"layer": setup.layer, **asdict(setup.geometry), "options": dict(setup.options)}
        | asdict(scope)
        for setup, scope in report.statistics.explorations.items()
    ]
    totals: Json = {"states": sum, "transitions": sum, "depth": max, "closed": all}
    summed = {key: total(s[key] for s in scopes) for key, total in totals.items() if scopes}
    return summed and summed | {"scopes": scopes}
