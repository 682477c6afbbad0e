"""What attention reads. Each slot has a tag of the token prefix last written to it.

- Full attention reads every committed position, and window attention the window and the shield.
- Each of those must hold its own prefix's tag, found through the target's own row and mapping.
- So must every cached page, since any may be matched next.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from kvoracle import properties, subjects
from kvoracle.cache.state import CacheState, Request
from kvoracle.geometry import Variant
from kvoracle.pool import HELD
from kvoracle.subjects import Subject
from kvoracle.tokens import describe

Tags = NDArray[np.uint64]
_NOTHING = 0
NO_TAGS = _NOTHING, _NOTHING


class Data:
    """The contents of both pools of one tier."""

    def __init__(self, state: CacheState) -> None:
        self._state = state
        self._full, self._swa = (
            np.zeros(len(pool.state) * state.page_size, np.uint64)
            for pool in (state.pools.full, state.pools.swa)
        )
        # By page, so that forgetting costs no more than writing did.
        self._written = [np.zeros(len(p.state), bool) for p in (state.pools.full, state.pools.swa)]

    def write(self, request: Request, positions: range) -> None:
        """Positions past the known tokens are drafts, which no one may read."""
        tags = np.zeros(len(positions), np.uint64)
        known = tags_of(request.tokens)[positions.start : positions.stop]
        tags[: len(known)] = known
        slots = list(request.row.slots[positions.start : positions.stop])
        if self._state.geometry.hybrid:
            self.put(
                slots, self._state.pools.mapping.take(slots, mode="wrap").tolist(), (tags, tags)
            )
        else:
            self.put(slots, [], (tags, _NOTHING))

    def get(self, full: list[int], swa: list[int]) -> list[Tags]:
        return [self._full.take(full, mode="wrap"), self._swa.take(swa, mode="wrap")]

    def put(self, full: list[int], swa: list[int], tags: Sequence[Tags | int]) -> None:
        sides = zip((self._full, self._swa), self._written, (full, swa), tags, strict=True)
        for contents, written, slots, its_tags in sides:
            places = np.array(slots, np.int64) % len(contents)  # They may not be judged yet.
            contents[places] = its_tags
            written[places // self._state.page_size] = True

    def after_writing(self, writes: Iterable[tuple[list[int], list[int], list[Tags]]]) -> "Data":
        """A copy, with those arguments of `put` carried out."""
        future = copy.copy(self)
        future._full, future._swa = self._full.copy(), self._swa.copy()
        for write in writes:
            future.put(*write)
        return future

    def forget_freed(self) -> None:
        """Clears freed pages' tags, or one reused without a write would seem to hold good data."""
        pools = self._state.pools
        sides = zip((self._full, self._swa), self._written, (pools.full, pools.swa), strict=True)
        for contents, written, pool in sides:
            freed = (written & (np.frombuffer(bytes(pool.state), np.uint8) != HELD)).nonzero()
            contents.reshape(len(written), -1)[freed], written[freed] = _NOTHING, False

    def judge_request(self, name: str, request: Request, first_query: int) -> None:
        """Read all that attention would, for the queries from that position on."""
        state, row = self._state, request.row
        variant, peerless = state.geometry.variant, state.peerless(row)
        window_start = max(0, first_query - state.geometry.window + 1)
        attended = np.zeros(row.committed, bool)
        attended[0 if variant is Variant.PURE_SWA else row.protected : request.shield] = True
        attended[window_start:] = True
        gone = attended[peerless.start : peerless.stop].nonzero()[0] + peerless.start
        if variant is not Variant.SINGLE and len(gone):
            positions = (subjects.position(name, int(at)) for at in gone)
            raise properties.DataMissing((position, "a peer", "freed") for position in positions)
        self._read(
            row.slots[: row.committed],
            tags_of(request.tokens)[: row.committed],
            attended if variant is Variant.PURE_SWA else True,
            attended,
            lambda at: (subjects.position(name, int(at)), request.tokens[: at + 1]),
        )

    def judge_cache(self) -> None:
        size, pages = self._state.page_size, list(self._state.table.values())
        if not pages:
            return
        tags: dict[bytes, Tags] = {}
        for page in sorted(pages, key=lambda page: -len(page.prefix)):
            if page.prefix not in tags:  # A leaf, whose tags are its ancestors' too.
                path = self._state.path(page.prefix, end := self._state.end_of(page.prefix))
                tags.update(zip(path, tags_of(page.prefix[:end]).reshape(-1, size), strict=True))

        def subject(index: int) -> tuple[Subject, bytes]:
            key = pages[index // size].prefix
            position = self._state.end_of(key) - size + index % size
            return Subject(f"cached position {position}", prefix=key), key[: position + 1]

        absent = [0] * size
        own_peers = self._state.is_host and self._state.copy_policy.host_extends_device
        self._read(
            [slot for page in pages for slot in page.slots or absent],
            np.concatenate([tags[page.prefix] for page in pages]),
            not own_peers or np.repeat([bool(page.slots) for page in pages], size),
            np.repeat([bool(page.live) for page in pages], size),
            subject,
            np.ravel([page.peers or absent for page in pages]) if own_peers else None,
        )

    def _read(
        self,
        slots: Sequence[int],
        expected: Tags,
        in_full: NDArray[np.bool_] | bool,
        in_swa: NDArray[np.bool_],
        subject: Callable[[int], tuple[Subject, bytes]],
        peers: NDArray[np.int64] | None = None,
    ) -> None:
        # Stale entries, which are not read, may name anything.
        places = np.array(slots, np.int64) % len(self._full)
        reads = [(False, self._full[places], in_full)]
        if self._state.geometry.hybrid:
            peers = self._state.pools.mapping[places] if peers is None else peers
            if len(missing := (in_swa & (peers == 0)).nonzero()[0]):
                raise properties.DataMissing((subject(i)[0], "a peer", "none") for i in missing)
            reads.append((True, self._swa[peers], in_swa))
        for is_peer, actual, is_read in reads:
            if len(wrong := (is_read & (actual != expected)).nonzero()[0]):
                raise properties.DataWrong(
                    (
                        at.peer() if is_peer else at,
                        describe(due),
                        "other data" if tag else "nothing",
                    )
                    for (at, due), tag in zip(map(subject, wrong), actual[wrong], strict=True)
                )


def tags_of(tokens: bytes) -> Tags:
    """A 64-bit hash of each prefix: the sum of its tokens, each times its position's weight."""
    weights = _weights(len(tokens).bit_length())[: len(tokens)]
    return ((np.frombuffer(tokens, np.uint8).astype(np.uint64) + 1) * weights).cumsum()


@cache
def _weights(bit_length: int) -> Tags:
    return np.random.PCG64(0).random_raw(1 << bit_length)
