"""Everything that the page says, as plain data."""

import json
from collections import Counter

from kvcheck.model.finding import Finding
from kvcheck.output import text
from kvcheck.output.changed_lines import format_changed_lines
from kvcheck.output.page import limits
from kvcheck.output.page.limits import Json, clipped
from kvcheck.output.page.recording import Recording, record
from kvcheck.output.text import counted
from kvcheck.search.report import Report
from kvcheck.search.worker import Worker


def page_contents(report: Report, worker: Worker) -> Json:
    findings, entries, room = report.findings, [], limits.PICTURE_BYTES
    for index, finding in enumerate(findings):
        recording = record(finding.failure, worker)
        sizes = [len(json.dumps(frame)) for frame in recording.frames]
        # An equal share, but the picture of the failure itself is kept while there is any room.
        share = min(room, max([room // (len(findings) - index), *sizes[-1:]]))
        while sum(sizes) > share:
            del sizes[0], recording.frames[0]
        room -= sum(sizes)
        entries.append(_entry(finding, recording, report))
    scopes = report.statistics.explorations.values()
    facts = ["an emulated GPU" if report.device == "cpu" else "the GPU"]
    facts += [counted(report.statistics.steps, "step")] if report.statistics.steps else []
    facts += [f"seed {report.seed}"] if report.seed is not None and not scopes else []
    facts += [f"{len(report.accepted)} accepted by the baseline"] if report.accepted else []
    facts += [f"{len(report.also_in_base)} also in the base"] if report.also_in_base else []
    verdicts = Counter(scope.verdict for scope in scopes)
    facts += [f"{counted(count, 'scope')} {verdict}" for verdict, count in verdicts.items()]
    cut_short = "The run was interrupted." if report.interrupted else ""
    if report.is_untouched:
        cut_short = "Nothing was searched, as the change is in no code that kvcheck loads."
    if not report.failed and (gaps := text.format_unexercised(report)):
        cut_short = f"{cut_short} Not checked: {gaps}.".strip()
    return {
        "target": clipped(report.target),
        "outcome": text.format_outcome(report).capitalize(),
        "facts": facts,
        "warning": clipped(f"Checking stopped: {report.error}" if report.error else cut_short),
        "changes": _changes(report),
        "findings": entries,
    }


def _changes(report: Report) -> Json | None:
    if not (lines := format_changed_lines(report)):
        return None
    missed = "\n".join(row.strip() for row in lines[1:-1])
    return {"count": lines[-1], "missed": clipped(missed, limits.TEXT_LENGTH)}


def _entry(finding: Finding, recording: Recording, report: Report) -> Json:
    failure, violation = finding.failure, recording.violation
    setup, steps = failure.trace.setup, failure.trace.steps
    geometry = setup.geometry
    facts = [f"window {geometry.window}"] if geometry.window else []
    facts += sorted(geometry.features)
    facts += [f"{name}={value}" for name, value in setup.all_options.items()]
    facts += ["the baseline says that these steps passed"] if finding.used_to_pass else []
    if others := sorted(finding.page_sizes - {geometry.page_size}):
        facts.append(f"also at page size {', '.join(map(str, others))}")
    return {
        "property": violation.name,
        "category": violation.category,
        "sentence": violation.sentence,
        "operation": clipped(failure.operation),
        "situation": sorted(failure.situation) if failure.ends_sequence else [],
        "layer": setup.layer,
        "variant": geometry.variant,
        "pageSize": geometry.page_size,
        "facts": list(map(clipped, facts)),
        "differences": [
            list(map(clipped, row))
            for row in text.difference_rows(finding, violation.differences[: limits.DIFFERENCES])
        ],
        "differenceCount": len(violation.differences),
        "steps": list(map(clipped, text.steps_and_calls(failure)[-limits.STEPS :])),
        "stepCount": len(steps),
        "frames": recording.frames,
        "problem": clipped(recording.problem),
        "text": clipped(
            text.format_finding(finding, report.target, report.device), limits.TEXT_LENGTH
        ),
    }
