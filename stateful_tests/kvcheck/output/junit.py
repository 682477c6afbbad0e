"""A report as JUnit XML: a case for each finding, and one for each part that had none."""

import re
from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from kvcheck.model.finding import Finding
from kvcheck.output.changed_lines import format_changed_lines
from kvcheck.output.text import counted, format_finding, title
from kvcheck.search.report import Report

_NOT_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def format_junit(report: Report) -> str:
    done = report.statistics
    suite = Element("testsuite", name=f"kvcheck {report.target}", time=f"{done.seconds:.2f}")
    properties = SubElement(suite, "properties")
    for name, value in (("device", report.device), ("seed", report.seed), ("steps", done.steps)):
        if value is not None:
            SubElement(properties, "property", name=name, value=str(value))

    failing = set()
    for finding in report.findings:
        if report.counts(finding):
            _add_finding(suite, report, finding, "failure", finding.failure.violation.sentence)
            setup = finding.failure.trace.setup
            failing |= {(setup.layer, setup.geometry.variant, size) for size in finding.page_sizes}
        else:
            _add_finding(suite, report, finding, "skipped", "Waste, which does not fail this run.")
    for finding in report.accepted:
        _add_finding(suite, report, finding, "skipped", "Accepted by the baseline.")
    for finding in report.also_in_base:
        _add_finding(suite, report, finding, "skipped", f"Also in {report.base}.")

    steps: Counter[tuple[str, str, int]] = Counter()
    for part, count in done.steps_by_configuration.items():
        steps[part.layer, part.variant, part.page_size] += count
    for (layer, variant, size), count in steps.items():
        if (layer, variant, size) not in failing:
            case = _add_case(suite, f"{layer}.{variant}", f"page size {size}")
            if count:
                SubElement(case, "system-out").text = f"No new finding in {counted(count, 'step')}."
            else:
                SubElement(case, "skipped", message="Not reached within the budget.")
    for layer, gap in ({} if report.failed else report.unexercised()).items():
        SubElement(_add_case(suite, layer, "the layer was exercised"), "error", message=gap)
    if report.lacks_lines:
        case = _add_case(suite, "run", "every changed line ran")
        SubElement(case, "error").text = "\n".join(format_changed_lines(report))
    if report.error or report.interrupted:
        case = _add_case(suite, "run", "checking came to its end")
        SubElement(case, "error", message=report.error or "interrupted")

    counts = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for name, tag in counts.items():
        suite.set(name, str(len(list(suite.iter(tag)))))
    root = Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    text = _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _add_finding(suite: Element, report: Report, finding: Finding, tag: str, message: str) -> None:
    failure, setup = finding.failure, finding.failure.trace.setup
    name = f"{title(failure)} (page size {setup.geometry.page_size})"
    name = "; ".join([name, *sorted(failure.places)])  # Viewers merge cases of one name.
    case = _add_case(suite, f"{setup.layer}.{setup.geometry.variant}", name)
    outcome = SubElement(case, tag, message=message, type=failure.violation.category)
    outcome.text = format_finding(finding, report.target, report.device)


def _add_case(suite: Element, group: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=f"kvcheck.{group}", name=name)
