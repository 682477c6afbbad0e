"""The table of cached prefixes: its shape, its locks, and what may leave it."""

from kvoracle import properties
from kvoracle.cache import commands as c
from kvoracle.cache.snapshot import CachedPage, CacheSnapshot
from kvoracle.cache.state import CacheState, SwaLock, describe
from kvoracle.commands import Command

Table = dict[bytes, CachedPage]
_UNLOCKING = c.Ending | c.Checkpoint | c.UnlockSwa | c.Preallocate | c.AbortTurn | c.Retire


def read_table(state: CacheState, after: CacheSnapshot) -> Table:
    size, table = state.page_size, {page.prefix: page for page in after.pages}
    for page in after.pages:
        key, end = page.prefix, state.end_of(page.prefix)
        whole = len(page.slots) == size or (not page.slots and key in state.shared)
        for holds, expected, actual in (
            (table[key] is page, "once", "twice"),
            (end % size == 0 and whole, "a whole page", "part of one"),
            (
                end == size or key[:-size] in table or key[:-size] in state.shared,
                "the page before it",
                "a gap",
            ),
            (page.live or state.geometry.hybrid, "live", "a tombstone with one pool"),
        ):
            if not holds:
                raise properties.CacheMalformed([(f"cached {describe(key)}", expected, actual)])
    return table


def judge_locks(state: CacheState, command: Command, before: Table, copy_ended: bool) -> None:
    """Recompute the locks from their holders. How far past a window one reaches is policy."""
    table, window = state.table, state.geometry.window
    paths: set[bytes] = set()
    windows: set[bytes] = set()
    may_hold_swa: set[bytes] = set()
    for request in state.requests.values():
        protected = request.row.protected
        paths.update(path := state.path(request.tokens, protected))
        if request.swa_lock is not SwaLock.RELEASED:
            may_hold_swa.update(path)
        if request.swa_lock is SwaLock.HELD:
            windows.update(state.path(request.tokens, protected, protected - window))

    may_hold_full = set(paths)
    for copy in state.copies.values():
        path = [key for prefix in copy.prefixes for key in state.path(prefix, state.end_of(prefix))]
        may_hold_full.update(path)
        may_hold_swa.update(path)
        if copy.to_host != state.is_host:  # It reads this tier.
            full, swa = map(set, copy.source)
            paths.update(key for key, page in table.items() if full.intersection(page.slots))
            windows.update(key for key, p in table.items() if swa and state.peers_of(p)[0] in swa)

    unlocks = copy_ended or isinstance(command, _UNLOCKING)
    for key, old in before.items():
        new = table.get(key)
        if old.full_locked and key in paths and (new is None or new.slots[:1] != old.slots[:1]):
            raise properties.EvictedLocked([(f"cached {describe(key)}", "kept", "freed")])
        if (
            old.live
            and old.swa_locked
            and (key in windows or not unlocks)
            and not (new and new.live)
        ):
            raise properties.EvictedLocked([(f"the peer of {describe(key)}", "kept", "freed")])

    for name, request in state.requests.items():
        for key in state.path(request.tokens, request.row.protected):
            span = slice(state.end_of(key) - state.page_size, state.end_of(key))
            cached = list(table[key].slots) if key in table else "a cached page"
            if (slots := list(request.row.slots[span])) != cached:
                raise properties.RowDetached([(f"{name}[{span.start}:{span.stop}]", cached, slots)])

    for key, page in table.items():
        sides = [("full", page.full_locked, key in paths, key in may_hold_full)]
        if state.geometry.hybrid:
            sides.append(
                ("SWA", page.swa_locked, page.live and key in windows, key in may_hold_swa)
            )
        for side, locked, must, may in sides:
            if must and not locked:
                raise properties.LockMissing([(f"{side} lock on {describe(key)}", "held", "none")])
            if locked and not may:
                raise properties.LockLeaked([(f"{side} lock on {describe(key)}", "none", "held")])


def judge_sizes(state: CacheState, after: CacheSnapshot) -> None:
    pages = state.table.values()
    full_evictable, swa_evictable = state.evictable()
    expected = {
        "full_available": state.pools.full.free_count(),
        "full_evictable": full_evictable,
        "full_protected": len(pages) - full_evictable,
        "swa_available": state.pools.swa.free_count(),
        "swa_evictable": swa_evictable,
        "swa_protected": sum(page.live for page in pages) - swa_evictable,
    }
    rows = [(name, expected[name] * state.page_size, size) for name, size in after.sizes.items()]
    if wrong := [row for row in rows if row[1] != row[2]]:
        raise properties.SizeWrong(wrong)


def judge_eviction(
    state: CacheState, command: c.Evict | c.EvictHost | c.Flush, before: Table
) -> None:
    """Sufficient means that the demand is met, or that nothing unlocked remains."""
    size, table = state.page_size, state.table
    everything = len(before) * size
    demands = (everything, 0) if isinstance(command, c.Flush) else (command.full, command.swa)
    freed_full = sum(bool(p.slots) for p in before.values()) - sum(
        bool(p.slots) for p in table.values()
    )
    freed_swa = sum(page.live for page in before.values()) - sum(p.live for p in table.values())
    for pool, demand, freed, left in zip(
        ("full", "SWA"), demands, (freed_full, freed_swa), state.evictable(), strict=True
    ):
        if freed * size < demand and left:
            actual = f"{freed * size}, with {left * size} more unlocked"
            raise properties.EvictShort([(f"{pool} tokens freed", demand, actual)])
