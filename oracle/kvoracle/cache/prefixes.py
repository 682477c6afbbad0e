"""The table of cached prefixes.

- A prefix is cached once, in whole pages, and only if the prefix before it is cached too.
- Only a hybrid has tombstones.
- Each size that the cache reports is exact.
- An eviction meets its demand, or leaves nothing that is unlocked.
- After an insert, all that the request computed is cached, and its own part of the last window is
  live. Less is waste.
"""

from collections.abc import Iterator

from kvoracle import properties, subjects
from kvoracle.cache.effect import Eviction, Insert
from kvoracle.cache.snapshot import CacheSnapshot
from kvoracle.cache.state import CacheState, Table, Tally
from kvoracle.geometry import Variant
from kvoracle.properties import Violation
from kvoracle.subjects import Subject


def read_table(state: CacheState, after: CacheSnapshot, whole: bool) -> tuple[Table, Tally]:
    size, table = state.page_size, {page.prefix: page for page in after.pages}
    tally = Tally.of(table.values()) if after.has_all_pages else state.tally_with(table.values())
    if not after.has_all_pages:
        table = state.table | table if table else state.table
    for page in (p for p in after.pages if whole or state.table.get(p.prefix) is not p):
        key, end = page.prefix, state.end_of(page.prefix)
        is_whole = len(page.slots) == size or (not page.slots and key in state.shared)
        has_parent = end == size or key[:-size] in table or key[:-size] in state.shared
        for holds, expected, actual in (
            (table[key] is page, "once", "twice"),
            (end % size == 0 and is_whole, "a whole page", "part of one"),
            (has_parent, "the page before it", "a gap"),
            (page.live or state.geometry.hybrid, "live", "a tombstone with one pool"),
        ):
            if not holds:
                raise properties.CacheMalformed([(subjects.cached(key), expected, actual)])
    return table, tally


def judge_sizes(state: CacheState, after: CacheSnapshot) -> None:
    tally = state.tally
    if state.shared and any("available" not in name for name in after.sizes):
        tally = Tally(tally.pages, tally.live, *state.evictable())
    expected = tally.sizes(state.page_size) | {
        "full_available": state.pools.full.free_count() * state.page_size,
        "swa_available": state.pools.swa.free_count() * state.page_size,
    }
    rows = [(name, expected[name], size) for name, size in after.sizes.items()]
    if wrong := [(Subject(n, quantity=n), due, size) for n, due, size in rows if due != size]:
        raise properties.SizeWrong(wrong)


def judge_eviction(state: CacheState, eviction: Eviction | None, before: Table) -> None:
    if eviction is None:
        return
    sides = zip(
        ("full", "SWA"), eviction, state.freed_since(before), state.evictable(), strict=True
    )
    for pool, demand, freed, pages_left in sides:
        if freed < demand and pages_left:
            actual = f"{freed}, with {pages_left * state.page_size} more unlocked"
            subject = Subject(f"{pool} tokens freed", pool=pool)
            raise properties.EvictShort([(subject, demand, actual)])


def judge_insert(state: CacheState, insert: Insert) -> Iterator[Violation]:
    (request, own_from), window = insert, state.geometry.window
    tokens, stop = request.tokens, request.row.committed - state.shift
    if state.geometry.variant is Variant.PURE_SWA and (request.shield or stop > window):
        stop = min(stop, request.shield)  # The rest is the window's, and may have left.
    stop -= stop % state.page_size
    if own_from < request.branch < stop:
        return  # It may stop there instead, so that the next such prompt finds a window.
    live = state.path(tokens, stop, max(own_from, stop - window))
    for key in state.path(tokens, stop):
        if key not in state.table or (key in live and not state.table[key].live):
            actual = "a tombstone" if key in state.table else "absent"
            yield properties.InsertDropped([(subjects.prefix(key), "cached", actual)])
            return
