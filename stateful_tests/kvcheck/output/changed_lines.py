"""How many of the changed lines ran, as a person reads it."""

from itertools import groupby

from kvcheck.search.report import Report

_MOST_ROWS = 12


def format_changed_lines(report: Report, in_full: bool = True) -> list[str]:
    if (account := report.changes) is None:
        return []
    rows = []
    by_function = groupby(account.missed.items(), lambda e: (e[0].file, e[0].function, e[1]))
    for (file, function, why), entries in by_function:
        first, *others = (line.number for line, _ in entries)
        numbers = f"{first}-{others[-1]}" if others else str(first)
        rows.append(f"  {report.relative(file)}:{numbers}{function and f' in {function}'}: {why}")
    if not in_full and (hidden := len(rows) - _MOST_ROWS) > 0:
        rows[_MOST_ROWS:] = [f"  and {hidden:,} more places, which -v lists"]
    count = f"{account.executed:,} of {account.lines:,} changed lines ran"
    return ["Changed lines that did not run:", *rows, count] if rows else [count]
