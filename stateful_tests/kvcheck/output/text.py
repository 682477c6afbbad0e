"""Findings and reports as a person reads them. Plain text, so that they paste anywhere."""

import re
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, islice

from kvcheck.layers import layer_named
from kvcheck.layers.trace_format import format_steps
from kvcheck.lockstep.scope import CALLS_IN_A_GROUP
from kvcheck.model.failure import Failure, names_lines
from kvcheck.model.finding import Finding
from kvcheck.output.changed_lines import format_changed_lines
from kvcheck.output.json_report import unchecked_operations
from kvcheck.search.baseline.entries import Entry
from kvcheck.search.report import Report
from kvoracle import Feature
from kvoracle.properties import Category, Difference

_ROWS_SHOWN = 8
_FINDINGS_SHOWN, _FINDINGS_LISTED = 3, 12  # Without -v.
_ALWAYS_SHOWN = (
    "version",
    "deployment",
    "flags_ignored",
    "not_checked",
    "numbering",
)  # Of the target's details.
_LABELS = {"kernels": "Kernels that really ran", "stand_ins": "Stand-ins ran in place of"}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def format_findings(report: Report, in_full: bool = True) -> str:
    """Each in full, but for those that repeat an earlier one on another variant or page size."""
    distinct: dict[object, Finding] = {}
    for finding in report.findings:
        failure = finding.failure
        lines = failure.places if names_lines(failure.violation) else None
        distinct.setdefault((title(failure), lines, finding.used_to_pass), finding)
    shown = list(distinct.values())[: None if in_full else _FINDINGS_SHOWN]
    text = "".join(f"{format_finding(f, report.target, report.device)}\n" for f in shown)
    if len(shown) < len(distinct):
        text += f"Not shown: {len(report.findings) - len(shown)} more. -v prints them.\n\n"
    elif repeats := len(report.findings) - len(distinct):
        text += f"Not shown: {repeats} more of these, on another layer, variant or page size.\n\n"
    return text


def format_finding(finding: Finding, target_name: str, device: str) -> str:
    failure = finding.failure
    violation, setup = failure.violation, failure.trace.setup
    geometry = setup.geometry
    facts = [geometry.variant, f"page size {geometry.page_size}", counted(geometry.pages, "page")]
    facts += [counted(geometry.swa_pages, "SWA page")] if geometry.hybrid else []
    facts += [f"window {geometry.window}"] if geometry.window else []
    facts += sorted(geometry.features - {Feature.HOST})
    facts += [counted(geometry.host_pages, "host page")] if geometry.host_pages else []
    facts += [counted(geometry.host_swa_pages, "host SWA page")] if geometry.host_swa_pages else []
    facts += [f"{name}={value}" for name, value in setup.all_options.items()]
    others = sorted(finding.page_sizes - {geometry.page_size})

    lines = [", ".join(facts) + (f" (also at page size {_listed(others)})" if others else ""), ""]
    lines += _numbered(failure)
    lines += ["", violation.sentence]
    lines += _table(
        [("", "expected", "actual"), *difference_rows(finding, violation.differences[:_ROWS_SHOWN])]
    )
    if (hidden := len(violation.differences) - _ROWS_SHOWN) > 0:
        lines.append(f"  and {hidden} more")
    if calls := [line for line in finding.calls if str(line) not in "".join(lines)]:
        lines += ["", "The engine's calls behind it:", *(f"  {line}" for line in calls)]
    if finding.changed_lines:
        ran = map(str, finding.changed_lines[:_FINDINGS_SHOWN])
        lines += ["", "Changed lines that these steps run:", *(f"  {line}" for line in ran)]
    if finding.used_to_pass:
        lines += ["", "The baseline accepts a fault like this, but says that these steps passed."]
    if finding.is_commoner:
        lines += ["", "The base has a fault like this, but on far fewer of the traces near it."]
    if finding.waits_more:
        lines += ["", "The base waits at these lines too, but fewer times in this step."]
    if also := sorted({title(other.failure) for other in finding.merged} - {title(failure)}):
        more = f", and {len(also) - _FINDINGS_SHOWN} more" * (len(also) > _FINDINGS_SHOWN)
        lines += ["", f"It also shows as: {'; '.join(also[:_FINDINGS_SHOWN])}{more}"]
    if finding.trace_path is not None:
        lines += ["", _replay_command(finding, target_name, device)]
    body = textwrap.indent("\n".join(lines), "  ")
    return printable(f"{violation.category.upper()}: {title(failure)}\n{body}\n")


def difference_rows(finding: Finding, rows: Iterable[Difference]) -> list[tuple[str, str, str]]:
    """A new line stands out among those that the base or the baseline has too."""
    old = {text for text, place in finding.failure.place_of.items() if place in finding.old_places}
    return [(s.text, due, f"{now} (not new)" if s.text in old else now) for s, due, now in rows]


def _replay_command(finding: Finding, target_name: str, device: str) -> str:
    words = ["kvcheck", "replay", str(finding.trace_path), target_name]
    if words[2].startswith("-"):  # Or it would be read as an option.
        words[2] = f"./{words[2]}"
    if finding.failure.violation.category is Category.WASTE:
        words.append("--fail-on-waste")
    return shlex.join(words if device == "cpu" else [*words, "--device", device])


def steps_and_calls(failure: Failure) -> list[str]:
    steps = format_steps(failure.trace)
    if not failure.calls:
        return steps
    width = max(len(step) if call else 0 for step, call in zip(steps, failure.calls, strict=True))
    pairs = zip(steps, failure.calls, strict=True)
    return [f"{step:{width}}  # {call}" if call else step for step, call in pairs]


def _numbered(failure: Failure) -> list[str]:
    """Iterations in a row that did the same share a line, as "3-7. step"."""
    lines, first, layer = [], 1, layer_named(failure.trace.setup.layer)
    for step, same in groupby(steps_and_calls(failure)):
        last = first + len(list(same)) - 1
        if last > first and failure.trace.steps[first - 1] == layer.iteration:
            lines.append(f"{first}-{last}. {step}")
        else:
            lines += [f"{number}. {step}" for number in range(first, last + 1)]
        first = last + 1
    return lines


def format_details(report: Report, only: Sequence[str] | None = None) -> list[str]:
    lines = []
    for name, value in report.statistics.details.items():
        if type(value) is list:
            items = list(map(str, value))
            value = ("; " if any("," in item for item in items) else ", ").join(items)
        if value and (only is None or name in only):
            lines.append(f"{_LABELS.get(name) or name.replace('_', ' ').capitalize()}: {value}")
    return lines


def format_summary(report: Report, in_full: bool = True) -> str:
    if report.is_untouched:
        verdict = (
            f"{report.target}: nothing was searched, as the change is in no code that kvcheck loads"
        )
        return printable("\n".join([*format_changed_lines(report, in_full), verdict]))
    lines, done = format_details(report, None if in_full else _ALWAYS_SHOWN), report.statistics
    steps_by_option: dict[str, int] = defaultdict(int)
    for configuration, steps in done.steps_by_configuration.items():
        for name, value in configuration.options:
            steps_by_option[f"{name}={value}"] += steps
    if steps_by_option and in_full:
        shares = (f"{option} {steps:,}" for option, steps in sorted(steps_by_option.items()))
        lines.append(f"Steps by option: {'; '.join(shares)}")
    lines += _hard_cases(report) if in_full else []
    lines += _unchecked(report)
    if done.unwatched_steps:
        watched = done.steps - done.unwatched_steps
        lines.append(
            f"The sync watch was on for {counted(watched, 'step')}; the others ran on the host"
            if watched
            else "The sync watch was off, as every step ran on the host"
        )
    if report.has_ended_early:
        lines.append("The search ended once it was red. With --steps or --seconds it goes on.")
    elif unreached := [c for c, steps in done.steps_by_configuration.items() if not steps]:
        total = len(done.steps_by_configuration)
        lines.append(f"Not reached within the budget: {len(unreached)} of {total} configurations")
    if verbs := _listed(sorted({exclusion.verb for _, exclusion in done.left_out})):
        lines.append(f"Left out after failing, in those situations only: {verbs}")
    lines = list(map(_wrapped, lines))

    lines += _explorations(report)
    if report.findings:
        rows = [("category", "caused by", "variant", "page size", "steps", "finding")]
        for finding in report.findings:
            failure, sizes = finding.failure, _listed(sorted(finding.page_sizes))
            variant, length = failure.trace.setup.geometry.variant, str(finding.length)
            played = layer_named(failure.trace.setup.layer).played
            rows.append(
                (failure.violation.category, played, variant, sizes, length, title(failure))
            )
        table = _table(rows)
        if not in_full and (hidden := len(report.findings) - _FINDINGS_LISTED) > 0:
            table[1 + _FINDINGS_LISTED :] = [f"  and {hidden} more"]
        lines += ["", *table, ""]
    lines += format_cautions(report) + format_baseline(report)
    lines += format_changed_lines(report, in_full)
    return printable("\n".join([*lines, format_verdict(report)]))


def format_outcome(report: Report) -> str:
    noun = "finding" if report.baseline.path is None and report.base is None else "new finding"
    return counted(len(report.findings), noun) if report.findings else f"no {noun}"


def format_verdict(report: Report) -> str:
    outcome, done = format_outcome(report), report.statistics
    if report.unexercised() and not report.failed:
        outcome = f"not checked, with {outcome}"
    device = "an emulated GPU" if report.device == "cpu" else "the GPU"
    return (
        f"{'Interrupted. ' if report.interrupted else ''}{report.target} on {device}: {outcome} in "
        f"{counted(done.steps, 'step')}, {done.seconds:.1f} s"
        + ("" if done.explorations else f", seed {report.seed}")
        + (f" in {len(report.seeds)} processes" if len(report.seeds) > 1 else "")
        + (f", {counted(done.settles, 'settle')}" if done.settles else "")
    )


def format_unexercised(report: Report) -> str:
    gaps = report.unexercised().items()
    return "; ".join(f"the {layer} layer was not exercised: {gap}" for layer, gap in gaps)


def format_cautions(report: Report) -> list[str]:
    """Where the verdict may not mean what it seems to."""
    lines, done = [], report.statistics
    if done.launches == 0 and done.steps > done.unwatched_steps:
        lines.append('No sync could show, as nothing ran on the device. Are tensors on "cuda"?')
    if not all(map(report.counts, report.findings)):
        lines.append("Waste does not fail the run without a base, a baseline or --fail-on-waste.")
    if report.base is not None and report.interrupted and report.all_findings:
        lines.append(
            f"Each finding was replayed on {report.base}, but not compared on other traces or by "
            "its count of waits."
        )
    if report.baseline.other_engines:
        lines.append(
            f"The baseline has no entry for the engine {report.info.engine}, "
            f"only for {_listed(report.baseline.other_engines)}."
        )
    return lines


def format_baseline(report: Report) -> list[str]:
    lines = []
    if report.baseline.path is not None:
        lines += [f"Accepted by {report.baseline.path}: {counted(len(report.accepted), 'finding')}"]
    if stale := report.baseline.stale:
        lines += map(stale_line, stale)
        lines += ["Delete a mended fault's entry, or the fault can come back unseen."]
    if report.base is not None:
        lines += [f"Also in {report.base}: {counted(len(report.also_in_base), 'finding')}"]
    return lines


def stale_line(entry: Entry) -> str:
    verdict = "No longer fires" if entry.trace else "Did not fire in this run"
    return f"{verdict}: {entry}"


def printable(text: str) -> str:
    """Text from a target or a file must not drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def title(failure: Failure) -> str:
    if failure.cause:
        return f"{failure.violation.name}: {failure.cause}"
    circumstances = sorted(failure.situation) if failure.ends_sequence else []
    return _listed([f"{failure.violation.name} in {failure.operation}", *circumstances])


def _explorations(report: Report) -> list[str]:
    if not report.statistics.explorations:
        return []
    rows = [("layer", "variant", "P", "pages", "W", "states", "transitions", "depth", "")]
    notes = {f"Scope: at most {CALLS_IN_A_GROUP} calls in a group": None}
    for setup, scope in report.statistics.explorations.items():
        layer, geometry = setup.layer, setup.geometry
        pages = f"{geometry.pages}+{geometry.swa_pages}" if geometry.hybrid else geometry.pages
        counts = f"{scope.states:,}", f"{scope.transitions:,}", scope.depth
        shape = geometry.variant, geometry.page_size, pages, geometry.window or ""
        rows.append(tuple(map(str, (layer, *shape, *counts, scope.verdict))))  # type: ignore[arg-type]
        if scope.states:
            notes[f"Scope of the {layer}: {scope.limits}"] = None
            ignored = "page numbers", "freed positions", *scope.merging_ignores
            notes[f"Merging ignores {_listed(ignored)}"] = None
    return [*map(_wrapped, notes), "", *_table(rows), ""]


def _hard_cases(report: Report) -> list[str]:
    """The JSON report has the count of each."""
    every, lines = report.statistics.hard_cases, []
    counts = +every  # Without those at 0.
    if counts:
        rarest = (f"{name} ({counts[name]:,})" for name in sorted(counts, key=counts.__getitem__))
        share = f"{len(counts)} of {len(every)}"
        lines.append(f"Situations reached: {share}. The rarest: {_listed(islice(rarest, 3))}")
    if missed := [name for name in every if name not in counts]:
        more = f", and {len(missed) - _ROWS_SHOWN} more" if len(missed) > _ROWS_SHOWN else ""
        lines.append(f"Situations not reached: {_listed(missed[:_ROWS_SHOWN])}{more}")
    return lines


def _unchecked(report: Report) -> list[str]:
    operations = defaultdict(list)
    for entry in unchecked_operations(report):
        engine = f"{entry['variant']} {entry['layer']}"
        operations[entry["lacked_by"], engine, _listed(entry["page_sizes"])].append(
            entry["operation"]
        )
    return [
        f"Not checked, as the {party} lacks them ({engine}, page size {sizes}): {_listed(names)}"
        for (party, engine, sizes), names in operations.items()
    ]


def _wrapped(line: str) -> str:
    return textwrap.fill(line, 100, subsequent_indent="    ")


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
