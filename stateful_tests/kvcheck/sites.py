"""Lines of a target's code: by number for a reader, and by their text for a baseline."""

import linecache
import re
from functools import cache
from pathlib import Path

_NAMED: dict[str, tuple[str, int, str]] = {}  # Each site that this process has named.


def location(file: str, line: int) -> str:
    """Short, and the same on every machine."""
    return f"{_short(file)}:{line}"


def site(file: str, line: int, function: str) -> str:
    name = f"{location(file, line)} in {function}"
    _NAMED[name] = file, line, function
    return name


@cache
def anchored(subject: str) -> str:
    """The subject, with the site that ends it spelled so that edits elsewhere leave it alone."""
    for name, (file, line, function) in _NAMED.items():
        if subject == name or subject.endswith(f" {name}"):
            return f"{subject.removesuffix(name)}{_anchor(file, line, function)}"
    return subject


def _anchor(file: str, line: int, function: str) -> str:
    lines = [" ".join(text.partition("  #")[0].split()) for text in linecache.getlines(file)[:line]]
    if len(lines) < line:  # There is no source.
        return f"{location(file, line)} in {function}"
    twins = 0
    for earlier in reversed(lines):
        twins += earlier == lines[-1]
        if re.match(rf"(async )?def {re.escape(function)}\b", earlier):
            break
    return f"{Path(file).name} in {function}: {lines[-1]}" + (f" (#{twins})" if twins > 1 else "")


def _short(file: str) -> str:
    return "/".join(Path(file).parts[-2:])
