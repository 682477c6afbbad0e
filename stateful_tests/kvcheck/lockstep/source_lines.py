"""Finds the line of a target's code that is behind a violation, and spells it for a baseline."""

import linecache
import re
import sys
import traceback
from functools import cache
from pathlib import Path
from types import FrameType

from kvcheck.sync.records import is_relay
from kvoracle.subjects import SourceLine, Subject

_NOT_THE_ENGINE = {"kvcheck", "kvoracle", "torch", "triton", "numpy", "greenlet", "coverage"}
_NOT_THE_ENGINE |= sys.stdlib_module_names


def is_engines(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_ENGINE


def line_of(frame: FrameType, number: int | None = None) -> SourceLine:
    return SourceLine(frame.f_code.co_filename, number or frame.f_lineno, frame.f_code.co_name)


def raising_line(error: BaseException) -> SourceLine:
    """The innermost line that is the target's own."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, number) for frame, number in frames if not is_relay(frame)]
    return line_of(*(own or frames)[-1])


def place_of(subject: Subject) -> str:
    """Its text, with the line known by its source and not by its number, so that it may move."""
    line = subject.line
    return subject.text.removesuffix(str(line)) + _by_source(line) if line else subject.text


@cache
def _by_source(line: SourceLine) -> str:
    texts = linecache.getlines(line.file)[: line.number]
    if len(texts) < line.number:  # There is no source.
        return str(line)
    codes = [" ".join(text.partition("  #")[0].split()) for text in texts]
    same_count = 0  # In its function, up to and including it.
    for earlier in reversed(codes):
        same_count += earlier == codes[-1]
        if re.match(rf"(async )?def {re.escape(line.function)}\b", earlier):
            break
    ordinal = f" (#{same_count})" if same_count > 1 else ""
    return f"{Path(line.file).name} in {line.function}: {codes[-1]}{ordinal}"
