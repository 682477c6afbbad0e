"""Sequences that have run changed lines, kept for a later change to the same functions.

It is only a cache. So what cannot be read is passed over, and what cannot be written is dropped.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path

from kvcheck.errors import CheckError
from kvcheck.layers.trace_format import format_trace, read_trace
from kvcheck.model.files import write_text
from kvcheck.model.trace import Trace
from kvcheck.search.aim.waypoints import Goal

_PER_FUNCTION = 6
_MOST_REPLAYED = 24
_OURS = "[0-9a-f]" * 16 + ".trace"


def folder_of(goal: Goal) -> str:
    """By names alone, which outlast edits."""
    return re.sub(r"[^\w.]", "_", f"{goal.file.parent.name}.{goal.file.stem}.{goal.function}")[
        -200:
    ]


def read_corpus(root: Path, goals: Iterable[Goal]) -> tuple[Trace, ...]:
    folders = (sorted((root / name).glob(_OURS)) for name in dict.fromkeys(map(folder_of, goals)))
    traces = []
    for path in islice(filter(None, chain.from_iterable(zip_longest(*folders))), _MOST_REPLAYED):
        with suppress(CheckError):
            traces.append(read_trace(path).trace)
    return tuple(dict.fromkeys(traces))


def write_corpus(root: Path, folders: Mapping[Trace, str]) -> None:
    """The first of each folder are kept, and the oldest there make room."""
    written = Counter[str]()
    with suppress(CheckError, OSError):
        for trace, folder in folders.items():
            written[folder] += 1
            if written[folder] <= _PER_FUNCTION:
                name = hashlib.sha256((text := format_trace(trace)).encode()).hexdigest()[:16]
                write_text(root / folder / f"{name}.trace", text)
        for folder in written:
            by_age = sorted((root / folder).glob(_OURS), key=lambda path: path.stat().st_mtime_ns)
            for path in by_age[:-_PER_FUNCTION]:
                path.unlink()
