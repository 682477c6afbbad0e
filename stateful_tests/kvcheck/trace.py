"""A sequence of commands with its setup, and the text file that holds one.

A trace is data. It is parsed, never executed, and cannot name code to load.
"""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from kvcheck.configuration import Setup
from kvcheck.errors import CheckError
from kvcheck.syntax import format_command, parse_command, parse_value, split_words, suggestion
from kvoracle import Feature, Geometry, Variant
from kvoracle.cache.commands import CACHE_COMMANDS
from kvoracle.commands import ALLOCATOR_COMMANDS, Command
from kvoracle.properties import PROPERTIES

FORMAT = 1
MAX_BYTES = 1 << 24
MAX_SLOTS = 1 << 24

_MAGIC = "kvcheck-trace"
_COMMANDS = {
    "allocator": {kind.verb: kind for kind in ALLOCATOR_COMMANDS},
    "cache": {kind.verb: kind for kind in CACHE_COMMANDS},
}
_HEADER: dict[str, type] = {
    "layer": str,
    "variant": Variant,
    "page-size": int,
    "pages": int,
    "swa-pages": int,
    "window": int,
    "host-pages": int,
    "host-swa-pages": int,
    "shows": str,
}


@dataclass(frozen=True)
class Trace:
    setup: Setup
    steps: tuple[Command, ...]


class TraceFile(NamedTuple):
    trace: Trace
    shows: str | None  # The property that it was saved for.
    step_lines: tuple[int, ...]


def format_trace(trace: Trace, shows: str | None = None, comments: Iterable[str] = ()) -> str:
    geometry = trace.setup.geometry
    header = {
        "layer": trace.setup.layer,
        "variant": geometry.variant,
        "page-size": geometry.page_size,
        "pages": geometry.pages,
        "swa-pages": geometry.swa_pages,
        "window": geometry.window,
        "host-pages": geometry.host_pages,
        "host-swa-pages": geometry.host_swa_pages,
        "shows": shows,
    }
    lines = [f"{_MAGIC} {FORMAT}"]
    # Split again, so that no line break in a target's message can end a comment.
    lines += [f"# {line}".rstrip() for comment in comments for line in comment.splitlines()]
    lines += [f"{key} {value}" for key, value in header.items() if value]
    lines += [f"feature {feature}" for feature in sorted(geometry.features - {Feature.HOST})]
    lines += [f"option {_quoted(name)}={_quoted(value)}" for name, value in trace.setup.options]
    return "\n".join([*lines, "", *map(format_command, trace.steps), ""])


def read_trace(path: Path) -> TraceFile:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CheckError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise CheckError(f"{path}: a trace may have at most {MAX_BYTES >> 20} MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments can hold anything but ASCII, so their encoding does not matter.
    return parse_trace(data.decode("utf-16" if wide else "utf-8-sig", "replace"), str(path))


def parse_trace(text: str, source: str = "trace") -> TraceFile:
    parser = _Parser()
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        try:
            if words := split_words(line.partition("#")[0]):
                parser.read(words, number)
        except ValueError as error:
            raise CheckError(f"{source}:{number}: {error}") from error
    try:
        return parser.finish()
    except ValueError as error:
        raise CheckError(f"{source}: {error}") from error


def _quoted(text: str) -> str:
    """A trace ignores case, spaces and comments, so an option keeps those by percent-encoding."""
    return re.sub(r"[^a-z0-9_./-]", lambda match: "%" + match[0].encode().hex("%"), text)


class _Parser:
    def __init__(self) -> None:
        self.began = False
        self.header: dict[str, Any] = {}
        self.features: set[Feature] = set()
        self.options: dict[str, str] = {}
        self.steps: dict[int, Command] = {}

    def read(self, words: list[str], line_number: int) -> None:
        key = words[0].replace("_", "-")
        if not self.began:
            self._read_version(words)
        elif key in _HEADER or key in ("option", "feature"):
            if self.steps:
                raise ValueError(f"{key} belongs above the first step")
            if len(words) != 2:
                raise ValueError(f"{key} takes one value")
            self._read_header(key, words[1])
        else:
            kinds = _COMMANDS[self.header.get("layer", "allocator")]
            if words[0] not in kinds and (hint := suggestion(key, _HEADER)) and not self.steps:
                raise ValueError(f"unknown header {words[0]!r}{hint}")
            self.steps[line_number] = parse_command(words, kinds)

    def finish(self) -> TraceFile:
        header = self.header
        if not self.began:
            raise ValueError("it is empty, and so not a trace")
        for key in ("variant", "page-size", "pages"):
            if key not in header:
                raise ValueError(f"the header has no {key} line")
        pages, swa_pages = header["pages"], header.get("swa-pages", 0)
        layer, window = header.get("layer", "allocator"), header.get("window", 0)
        host = header.get("host-pages", 0), header.get("host-swa-pages", 0)
        flags = {feature.value: True for feature in self.features - {Feature.HOST}}
        geometry = Geometry(
            header["variant"], header["page-size"], pages, swa_pages, window, *host, **flags
        )
        if not self.features <= geometry.features:
            raise ValueError("a host tier needs a host-pages line, of 1 or more")
        if layer == "cache" and geometry.variant is not Variant.SINGLE and not window:
            raise ValueError(f"a {geometry.variant} cache needs a window line, of 1 or more")
        if max(pages, swa_pages, *host) * geometry.page_size > MAX_SLOTS:
            raise ValueError(f"a pool may have at most {MAX_SLOTS:,} slots")
        if not self.steps:
            raise ValueError("it has no steps")
        setup = Setup(layer, geometry, tuple(self.options.items()))
        trace = Trace(setup, tuple(self.steps.values()))
        return TraceFile(trace, header.get("shows"), tuple(self.steps))

    def _read_version(self, words: list[str]) -> None:
        if words[0] != _MAGIC or len(words) != 2:
            raise ValueError(f"not a trace: it must begin with '{_MAGIC} {FORMAT}'")
        version = parse_value(words[1], int)
        if version > FORMAT:
            raise ValueError(f"format {version} needs a newer kvcheck; this one reads {FORMAT}")
        if version < 1:
            raise ValueError(f"there is no format {version}")
        self.began = True

    def _read_header(self, key: str, text: str) -> None:
        if key == "feature":
            self.features.add(parse_value(text, Feature))
            return
        if key == "option":
            name, _, value = map(unquote, text.partition("="))
            if not name or not value:
                raise ValueError(f"expected NAME=VALUE, not {text!r}")
            if self.options.setdefault(name, value) != value:
                raise ValueError(f"option {name} is given twice")
            return
        if key in self.header:
            raise ValueError(f"{key} is given twice")
        self.header[key] = parse_value(text, _HEADER[key])
        if key == "layer" and text not in _COMMANDS:
            raise ValueError(f"unknown layer {text!r}: choose {' or '.join(_COMMANDS)}")
        if key == "shows" and text not in PROPERTIES:
            raise ValueError(f"unknown property {text!r}{suggestion(text, PROPERTIES)}")
