"""A JSON report as GitHub's annotations and job summary. A target's text stays text in both."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

Json = dict[str, Any]

_MOST_ANNOTATIONS = 10  # Of each level. GitHub shows no more for a step.
_MOST_ROWS = 50


def annotations(report: Json) -> Iterator[str]:
    """Workflow commands, one to a line."""
    for finding in report["findings"][:_MOST_ANNOTATIONS]:
        place = {
            key: line[key] for line in finding.get("source", [])[:1] for key in ("file", "line")
        }
        title = f"kvcheck: {finding['property']}"
        yield _command("error", "\n".join(_explanation(finding)), title=title, **place)
    for first, last in _stretches(report)[:_MOST_ANNOTATIONS]:
        place = {"file": first["file"], "line": first["line"], "endLine": last["line"]}
        yield _command("warning", f"This did not run: {first['why']}.", title="kvcheck", **place)
    if problem := _problem(report):
        yield _command("error", problem, title="kvcheck could not check")


def summary(report: Json) -> str:
    findings, problem = report["findings"], _problem(report)
    outcome = f"{len(findings)} new" if findings else "not checked" if problem else "nothing new"
    parts = [f"## kvcheck: {outcome}", f"{report['steps']:,} steps, seed {report['seed']}."]
    parts += [_fenced(problem)] if problem else []
    for finding in findings[:_MOST_ROWS]:
        lines = [f"{s['file']}:{s['line']} in {s['function']}" for s in finding.get("source", [])]
        parts.append(_fenced("\n".join([finding["property"], *lines, *_explanation(finding)])))
    if changes := report.get("changes"):
        parts.append(f"{changes['executed']:,} of {changes['lines']:,} changed lines ran.")
        rows = [f"{a['file']}:{a['line']}-{b['line']}  {a['why']}" for a, b in _stretches(report)]
        parts += [_fenced("\n".join(rows[:_MOST_ROWS]))] if rows else []
    return "\n\n".join(parts) + "\n"


def _problem(report: Json) -> str:
    gaps = report.get("not_exercised", {}).items()
    unexercised = "; ".join(f"the {layer} layer was not exercised: {gap}" for layer, gap in gaps)
    interrupted = "The run was interrupted." if report.get("interrupted") else ""
    return report.get("error") or interrupted or ("" if report["findings"] else unexercised)


def _explanation(finding: Json) -> list[str]:
    rows = finding["differences"][:3]
    lines = [
        f"{row['subject']}: expected {row['expected']}, actual {row['actual']}" for row in rows
    ]
    return [finding["message"], *lines, f"Its trace is {finding['trace']}"]


def _stretches(report: Json) -> list[tuple[Json, Json]]:
    """The first and the last line that did not run, of each function."""
    missed = (report.get("changes") or {}).get("missed", [])
    groups = groupby(missed, lambda line: (line["file"], line["function"], line["why"]))
    return [(lines[0], lines[-1]) for lines in (list(group) for _, group in groups)]


def _command(level: str, message: str, **properties: object) -> str:
    listed = ",".join(f"{name}={_escaped(str(v), ':,')}" for name, v in properties.items())
    return f"::{level} {listed}::{_escaped(message)}"


def _escaped(text: str, more: str = "") -> str:
    return re.sub(f"[%\r\n{more}]", lambda match: f"%{ord(match[0]):02X}", text)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
