"""Every page is free, pending, or has one owner: a cached prefix, a request or a copy."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvoracle import properties
from kvoracle.cache.snapshot import CacheSnapshot
from kvoracle.cache.state import CacheState, describe
from kvoracle.geometry import Variant
from kvoracle.pool import FREE, HELD, PENDING, Pool


class Claim(NamedTuple):
    owner: bytes | tuple[str, int]  # A cached prefix, or a request and a position.
    slots: Sequence[int]  # From the start of one page.
    live: bool
    peers: Sequence[int] | None = None

    def __str__(self) -> str:
        if isinstance(self.owner, bytes):
            return f"cached {describe(self.owner)}"
        name, start = self.owner
        return f"{name}[{start}:{start + len(self.slots)}]"


def judge_ownership(state: CacheState, after: CacheSnapshot) -> None:
    """Work out both pools and the mapping from the owners, and demand that they be so."""
    pools, size, hybrid = state.pools, state.page_size, state.geometry.hybrid
    actual = after.allocator.mapping
    full_owners: dict[int, Claim] = {}
    swa_owners: dict[int, Claim] = {}
    if hybrid:
        pools.check_mapping_size(actual)
        pools.mapping[:-1] = 0
    for claim in _claims(state, after):
        slots = claim.slots or claim.peers or ()
        first, count = slots[0], len(slots)
        if list(slots) != list(range(first // size * size, first // size * size + count)):
            raise properties.AllocLayout([(claim, "one page, in order", list(slots))])
        if not claim.slots:
            _own(pools.swa, swa_owners, first // size, claim)
            continue
        _own(pools.full, full_owners, first // size, claim)
        # Caching a stale slot is one fault whether or not anyone has taken it since, and under
        # one name it can be shrunk to the case where no one has.
        was_free = pools.full.state[first // size] == FREE
        if was_free and isinstance(claim.owner, bytes) and not state.one_tree:
            subject = f"{pools.full.label} page {first // size}"
            raise properties.PageOwnedTwice([(subject, "free", claim)])
        if hybrid and claim.live:
            peer = int(actual[first] if claim.peers is None else claim.peers[0])
            if peer == 0:
                raise properties.PeerMissing([(f"the peer of {claim}", "a slot", 0)])
            _own(pools.swa, swa_owners, peer // size, claim)
            pools.pair(first, peer - peer % size, count)
            if claim.peers is not None and list(claim.peers) != list(range(peer, peer + count)):
                raise properties.PeerWrong([(f"the peers of {claim}", "one page", claim.peers)])

    for name, copy in state.copies.items():
        if copy.to_host == state.is_host:
            for pool, owners, slots in zip(
                (pools.full, pools.swa), (full_owners, swa_owners), copy.target, strict=True
            ):
                for start in range(0, len(slots), size):
                    claim = Claim((f"copy {name}", start), slots[start : start + size], live=False)
                    page = slots[start] // size
                    if state.one_tree:  # The copy stands in for the prefix that has the page.
                        if page not in owners:
                            raise properties.DataLost([(claim, "cached", "not cached")])
                        if isinstance(owners[page].owner, bytes):
                            del owners[page]
                    _own(pool, owners, page, claim)

    for pool, owners in [(pools.full, full_owners), (pools.swa, swa_owners)][: 1 + hybrid]:
        pool.put_all(HELD, PENDING if state.in_group else FREE)
        pool.put(owners, HELD)
    pools.compare(after.allocator)


def _claims(state: CacheState, after: CacheSnapshot) -> Iterator[Claim]:
    for page in after.pages:
        yield Claim(page.prefix, page.slots, page.live, page.peers)
    size, one_pool = state.page_size, state.geometry.variant is Variant.PURE_SWA
    for name, row in after.rows.items():
        peerless = state.peerless(row)
        for start in range(row.protected, len(row.slots), size):
            # In an all-SWA row those entries are stale, and may be anyone's.
            if not (one_pool and start in peerless):
                yield Claim((name, start), row.slots[start : start + size], start not in peerless)


def _own(pool: Pool, owners: dict[int, Claim], page: int, claim: Claim) -> None:
    subject = f"{pool.label} page {page}"
    if not 0 < page < len(pool.state):
        raise properties.PageInvalid([(subject, "no owner", claim)])
    if pool.state[page] >= PENDING:
        raise properties.PageOwnedTwice([(subject, "pending", claim)])
    if owners.setdefault(page, claim) is not claim:
        raise properties.PageOwnedTwice([(subject, "one owner", f"{owners[page]} and {claim}")])
