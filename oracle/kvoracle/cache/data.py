"""Data tags: each slot remembers the token prefix last written to it, as real K and V would."""

from collections.abc import Iterable, Sequence

from kvoracle import properties
from kvoracle.cache.state import CacheState, Request, describe
from kvoracle.geometry import Variant
from kvoracle.pool import HELD


class Data:
    """Both pools' contents. Slots are found through the target's own rows and mapping."""

    def __init__(self, state: CacheState) -> None:
        self._state = state
        self._full: dict[int, bytes | None] = {}
        self._swa: dict[int, bytes | None] = {}

    def write(self, request: Request, positions: range) -> None:
        """Positions past the known tokens are drafts, which no one may read."""
        state = self._state
        for position in positions:
            slot = request.row.slots[position]
            tag = request.tokens[: position + 1] if position < len(request.tokens) else None
            self._full[slot] = tag
            if state.geometry.hybrid and (peer := int(state.pools.mapping[slot])):
                self._swa[peer] = tag

    def forget_freed(self) -> None:
        """Or a page that was freed and taken again unwritten would seem to hold the right data."""
        pools, size = self._state.pools, self._state.page_size
        for tags, pool in ((self._full, pools.full), (self._swa, pools.swa)):
            held = (pool.state == HELD).tolist()
            for slot in [slot for slot in tags if not held[slot // size]]:
                del tags[slot]

    def judge_request(self, name: str, request: Request, first_query: int) -> None:
        """Read all that attention would, for the queries from that position on."""
        state, row = self._state, request.row
        variant, subject = state.geometry.variant, f"{name}[{{}}]"
        window = range(max(0, first_query - state.geometry.window + 1), row.committed)
        shield_start = 0 if variant is Variant.PURE_SWA else row.protected
        attended = [*range(shield_start, min(request.shield, window.start)), *window]
        if variant is not Variant.SINGLE:
            peerless = state.peerless(row)
            if gone := [position for position in attended if position in peerless]:
                raise properties.DataMissing((subject.format(p), "a peer", "freed") for p in gone)
        in_full = attended if variant is Variant.PURE_SWA else range(row.committed)
        self._read(subject, request.tokens, row.slots, in_full, attended)

    def judge_cache(self) -> None:
        """Any cached page may be matched next."""
        for key, page in self._state.table.items():
            positions = range(len(key) - len(page.slots), len(key))
            slots = dict(zip(positions, page.slots, strict=True))
            self._read("cached position {}", key, slots, positions, positions if page.live else ())

    def _read(
        self,
        subject: str,
        tokens: bytes,
        slots: Sequence[int] | dict[int, int],
        in_full: Iterable[int],
        in_swa: Iterable[int],
    ) -> None:
        reads = [("", position, self._full.get(slots[position])) for position in in_full]
        for position in in_swa if self._state.geometry.hybrid else ():
            if not (peer := int(self._state.pools.mapping[slots[position]])):
                raise properties.DataMissing([(subject.format(position), "a peer", "none")])
            reads.append(("the peer of ", position, self._swa.get(peer)))
        if wrong := [
            (
                side + subject.format(position),
                describe(tokens[: position + 1]),
                describe(tag or b""),
            )
            for side, position, tag in reads
            if tag != tokens[: position + 1]
        ]:
            raise properties.DataWrong(wrong)
