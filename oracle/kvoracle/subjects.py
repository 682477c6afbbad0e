"""What a violation is about, as data, so that no reader has to parse its wording."""

from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, NamedTuple

from kvoracle.tokens import describe

DEVICE, HOST = "device", "host"


class SourceLine(NamedTuple):
    """A line of the target's code."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        """Short, and the same on every machine."""
        return f"{'/'.join(PurePath(self.file).parts[-2:])}:{self.number} in {self.function}"


@dataclass(frozen=True)
class Subject:
    """`text` is for a person. Of the other fields, those that apply are set."""

    text: str
    tier: str = DEVICE
    pool: str | None = None  # "full" or "SWA".
    page: int | None = None  # Of that pool.
    slots: tuple[int, ...] = ()  # Of that pool.
    entry: int | None = None  # Of the mapping: a full slot.
    request: str | None = None  # At the allocator layer, a run.
    positions: range | None = None  # In that request's row.
    prefix: bytes | None = None  # The key of a cached page.
    is_peer: bool = False  # It is about the SWA side of those positions, or of that cached page.
    quantity: str | None = None  # A watermark of that request, or a size that the target reports.
    owners: tuple["Subject", ...] = ()  # Of the page or the entry.
    cause: str | None = None  # What tells this fault from others of its property.
    line: SourceLine | None = None  # `text` then ends with it.
    calls: tuple[SourceLine, ...] = ()  # The target's, that last took or freed the page.

    def __str__(self) -> str:
        return self.text

    def reworded(self, template: str, **changes: Any) -> "Subject":
        return replace(self, text=template.format(self.text), **changes)

    def peer(self) -> "Subject":
        return self.reworded("the peer of {}", is_peer=True)


def page(pool: str, number: int, *owners: Subject) -> Subject:
    return Subject(f"{pool} page {number}", pool=pool, page=int(number), owners=owners)


def request(name: str) -> Subject:
    return Subject(name, request=name)


def position(request: str, at: int) -> Subject:
    return Subject(f"{request}[{at}]", request=request, positions=range(at, at + 1))


def span(request: str, start: int, stop: int) -> Subject:
    return Subject(f"{request}[{start}:{stop}]", request=request, positions=range(start, stop))


def watermark(request: str, name: str) -> Subject:
    return Subject(f"{name} length of {request}", request=request, quantity=name)


def prefix(key: bytes, tier: str = DEVICE) -> Subject:
    return Subject(describe(key), tier, prefix=key)


def cached(key: bytes) -> Subject:
    return prefix(key).reworded("cached {}")


def source(line: SourceLine) -> Subject:
    return Subject(str(line), line=line)
