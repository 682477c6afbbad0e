"""Finds the pages, entries, positions and prefixes that a violation's differences name."""

import re
import traceback
from dataclasses import dataclass, field

from kvcheck.page.moment import Moment, Tier
from kvoracle import Violation, properties
from kvoracle.cache.host import HostTier
from kvoracle.properties import Category, Difference

_DIFFERENCES_READ = 4096  # More than a frame can draw.
_PAGE = re.compile(r"(full|SWA) page (-?\d+)")
_ENTRY = re.compile(r"mapping\[(\d+)\]")
_SPAN = re.compile(r"(\S+)\[(\d+)(?::(\d+))?\]")
_FILLED = re.compile(r"slots of (\S+) from (\d+)")
_WATERMARK = re.compile(r"(\w+) length of (\S+)")
_TOKENS = re.compile(r"\d+\*\d+(?: \d+\*\d+)*")
_CACHED_POSITION = re.compile(r"cached position (\d+)")


@dataclass
class Marks:
    """Of one tier."""

    pages: dict[tuple[str, int], str] = field(default_factory=dict)  # By pool and page: why.
    entries: dict[int, str] = field(default_factory=dict)  # By slot: what it should map to.
    pieces: set[tuple[str, int]] = field(default_factory=set)  # A row, and an index in its pieces.
    watermarks: set[tuple[str, str]] = field(default_factory=set)  # A row, and which.
    prefixes: set[bytes] = field(default_factory=set)
    sizes: set[str] = field(default_factory=set)
    doubles: bool = False  # So a second owner is not the legal sharing of an offset pairing.
    leaks: bool = False  # So a page without an owner is not just one that was never judged.


def find_marks(moment: Moment, violation: Violation | None) -> list[Marks]:
    """One for each tier."""
    marks = [Marks() for _ in moment.tiers]
    if violation is None:
        return marks
    on_host = _raised_by_host_tier(violation)
    finder = _Finder(moment, moment.tiers[on_host], marks[on_host])
    if isinstance(violation, properties.ContractBroken):
        finder.read_contract(violation.differences[0])
    elif violation.category is Category.CORRUPTION:
        marks[on_host].doubles = isinstance(violation, properties.PageOwnedTwice)
        marks[on_host].leaks = isinstance(violation, properties.PageLeaked)
        for difference in violation.differences[:_DIFFERENCES_READ]:
            finder.read(difference)
    return marks


def _raised_by_host_tier(violation: Violation) -> bool:
    """Both tiers are judged by the same code, in the same words."""
    frames = traceback.walk_tb(violation.__traceback__)
    return any(frame.f_code is HostTier.judge.__code__ for frame, _ in frames)


class _Finder:
    def __init__(self, moment: Moment, tier: Tier, marks: Marks) -> None:
        self._rows, self._tier, self._marks = moment.rows, tier, marks
        self._size = tier.geometry.page_size

    def read(self, difference: Difference) -> None:
        subject, expected, actual = difference
        marks = self._marks
        if match := _PAGE.fullmatch(subject):
            marks.pages[match[1], int(match[2])] = f"expected {expected}"
            self._mark_owners(actual)
        elif match := _ENTRY.match(subject):
            marks.entries[int(match[1])] = expected
            if (page := int(match[1]) // self._size) <= self._tier.geometry.pages:
                self._mark_page(page, f"{match[0]} should be {expected}")
            self._mark_owners(subject[match.end() :])
        elif match := _WATERMARK.fullmatch(subject):
            marks.watermarks.add((match[2], match[1]))
        elif subject in self._tier.sizes:
            marks.sizes.add(subject)
        elif not subject.startswith("match of"):  # That is a prompt, and no page of the cache.
            if match := _FILLED.fullmatch(subject):
                subject = f"{match[1]}[{match[2]}]"
            pages = self._mark_owners(subject)
            if match := _CACHED_POSITION.search(subject):
                pages += self._mark_cached_position(int(match[1]), expected)
            is_peer = subject.startswith(("the peer", "SWA lock"))
            for page in pages:
                self._mark_page(page, f"{difference.subject}: expected {expected}", is_peer)

    def read_contract(self, difference: Difference) -> None:
        # Any other contract may be of either inner pool, and the violation does not say which.
        if difference.expected.startswith("swa.") or not self._tier.geometry.hybrid:
            for slot in re.findall(r"-?\d+", difference.actual):
                self._mark_page(int(slot) // self._size, f"broke {difference.expected}")

    def _mark_page(self, page: int, why: str, is_peer: bool = False) -> None:
        """The full page stands in for a peer that is gone."""
        pools, peer_slot = self._tier.pools, self._tier.peer_of(page * self._size)
        if is_peer and peer_slot:
            self._marks.pages.setdefault((pools[1].label, peer_slot // self._size), why)
        else:
            self._marks.pages.setdefault((pools[0].label, page), why)

    def _mark_owners(self, text: str) -> list[int]:
        """Returns the full pages of the positions and prefixes that it names."""
        pages = []
        for name, first, end in _SPAN.findall(text):
            start, stop = int(first), int(end or int(first) + 1)
            pieces = self._rows[name].pieces if name in self._rows else []
            # Only a watermark cuts a page in two, so the pieces are near these indexes.
            for index in range(start // self._size, min(stop // self._size + 6, len(pieces))):
                if pieces[index].start < stop and start < pieces[index].stop:
                    self._marks.pieces.add((name, index))
                    pages.append(pieces[index].page)
        for key in map(_spelled, _TOKENS.findall(text)):
            self._marks.prefixes.add(key)
            for cached in self._tier.cached:
                pages += self._tier.pages_of(cached) if cached.prefix == key else []
        return pages

    def _mark_cached_position(self, position: int, expected: str) -> list[int]:
        if not _TOKENS.fullmatch(expected):
            return []
        length = (position // self._size + 1) * self._size + self._tier.geometry.bigram
        tokens = _spelled(expected)
        found = [p for p in self._tier.cached if len(p.prefix) == length]
        found = [page for page in found if page.prefix.startswith(tokens)]
        self._marks.prefixes.update(page.prefix for page in found)
        return [page for cached in found for page in self._tier.pages_of(cached)]


def _spelled(tokens: str) -> bytes:
    stretches = (stretch.split("*") for stretch in tokens.split())
    return b"".join(bytes([int(token)]) * int(times) for token, times in stretches)
