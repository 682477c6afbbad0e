"""The pools, after each iteration.

- No page is free twice, and none is outside its pool.
- No page is free that a running request will read, or that its row in a step in flight reads. A
  request that has ended or been retracted may give up such a page: later steps run behind that one.
- Nor is a page free that holds a running request's recurrent state, or that a load may write.
- A request that has never run, and that admission passes over, keeps no state page, unless it may
  be waiting for a prefetch.
- Where pages are counted by reference, each count is the number of holders, and the free pages are
  exactly those with none.
- At rest, every page is either free or cached, and none is locked. After a flush all are free.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from kvoracle import properties, subjects
from kvoracle.scheduler.commands import Turn
from kvoracle.scheduler.groups import Pool
from kvoracle.scheduler.observed import Cached, Counts, Snapshot
from kvoracle.scheduler.state import SchedulerState, Stage


def judge_pages(state: SchedulerState, snapshot: Snapshot) -> None:
    free = {pool: _distinct(pool, listed) for pool, listed in snapshot.free.items()}
    first_in_flight = state.forward_count - snapshot.steps_in_flight
    for name, tables in snapshot.running.items():
        if (request := state.open.get(name)) is None:
            continue
        in_flight = [at for step, at in request.starts.items() if step >= first_in_flight]
        query = min([request.computed, *in_flight])
        for group, table in zip(state.attention, tables, strict=True):
            first, pool = group.first_read(query), group.pool
            pages = (table[first : request.computed] // pool.page_size).tolist()
            if free[pool].isdisjoint(pages) and 0 not in pages:
                continue
            at, page = next((a, p) for a, p in enumerate(pages, first) if p in free[pool] or not p)
            holder = subjects.position(name, at)
            why = "a step in flight reads it" if at < group.first_read(request.computed) else ""
            due = f"held, as {why}" if why else "held"
            row = subjects.page(pool.label, page, holder), f"{due} by {holder}", "free"
            if not page:
                gone = holder.reworded(f"the {pool.label} slot of {{}}", pool=pool.label, page=0)
                row = gone, due, "given up"
            raise properties.PageFreedWhileHeld([row])
        for pool, page in request.state_pages:
            if page in free[pool]:
                holder = subjects.request(name).reworded("the state of {}")
                row = subjects.page(pool.label, page, holder), f"held by {holder}", "free"
                raise properties.PageFreedWhileHeld([row])
    for pool, loading in state.memory.loading.items():
        for slot, name in loading.items():
            if (page := slot // pool.page_size) in free[pool]:
                holder = subjects.request(name).reworded("the load of {}")
                row = subjects.page(pool.label, page, holder), f"held by {holder}", "free"
                raise properties.PageFreedWhileHeld([row])
    for name, (pool, page) in snapshot.queued_states.items():
        request = state.open.get(name)
        if request and request.stage is Stage.WAITING and not isinstance(request.options, Turn):
            row = subjects.page(pool.label, page), f"free while {name} waits", f"held by {name}"
            raise properties.RefusalChangedState([row])
    for pool, counts in snapshot.counts.items():
        _judge_counts(pool, free[pool], counts)


def _judge_counts(pool: Pool, free: set[int], counts: Counts) -> None:
    held = set(counts.held)
    if outside := _outside(pool, counts.held):
        raise properties.PageInvalid(_rows(pool, outside, "not in use", "held"))
    if both := free & held:
        raise properties.PageFreedWhileHeld(_rows(pool, both, "held or free", "both"))
    if len(free) + len(held) < pool.pages:
        lost = set(range(1, pool.pages + 1)) - free - held
        raise properties.PageLeaked(_rows(pool, lost, "held or free", "lost"))
    holders = [0] * pool.pages
    for page in counts.held:
        holders[page - 1] += 1
    if holders != counts.references:
        raise properties.PageMiscounted(
            (subjects.page(pool.label, page), f"a count of {due}", count)
            for page, (due, count) in enumerate(zip(holders, counts.references, strict=True), 1)
            if due != count
        )
    if counts.free != len(free):
        counted = subjects.Subject(f"free pages of the {pool.label} pool", cause="free pages")
        raise properties.SizeWrong([(counted, len(free), counts.free)])


def judge_rest(state: SchedulerState, snapshot: Snapshot, cache: Mapping[Pool, Cached]) -> None:
    # A host tier may fetch a prefix from its storage for a request that then never runs.
    may_have_fetched = bool(state.geometry.host_pages) and state.has_had_requests
    is_empty = state.is_flushed and not may_have_fetched
    for pool, listed in snapshot.free.items():
        free, cached = _distinct(pool, listed), cache.get(pool, Cached())
        kept = Counter([*cached.evictable, *cached.locked])
        lost = set(range(1, pool.pages + 1)) - free - (set() if is_empty else set(kept))
        for kind, pages, due, actual in (
            (properties.PageInvalid, _outside(pool, list(kept)), "not in use", "cached"),
            (properties.PageFreedWhileHeld, free & set(kept), "cached or free", "both"),
            (properties.PageOwnedTwice, _repeated(kept), "cached once", "cached twice"),
            (properties.LockLeaked, set(cached.locked), "evictable", "locked, with no request"),
            (properties.PageLeaked, lost, "free" if is_empty else "free or cached", "lost"),
        ):
            if pages:
                raise kind(_rows(pool, pages, due, actual))
        size = len(cached.evictable) * pool.page_size
        if cached.evictable_size not in (None, size):
            counted = subjects.Subject(
                f"evictable size of the {pool.label} pool", cause=f"{pool.label} pool"
            )
            raise properties.SizeWrong([(counted, size, cached.evictable_size)])


def _distinct(pool: Pool, free_list: Sequence[int]) -> set[int]:
    pages = set(free_list)
    if outside := _outside(pool, free_list):
        raise properties.PageInvalid(_rows(pool, outside, "not in use", "free"))
    if len(pages) < len(free_list):
        twice = _repeated(Counter(free_list))
        raise properties.PageFreeTwice(_rows(pool, twice, "free once", "free twice"))
    return pages


def _outside(pool: Pool, pages: Sequence[int]) -> set[int]:
    if len(pages) == 0 or (min(pages) > 0 and max(pages) <= pool.pages):
        return set()
    return {page for page in pages if not 0 < page <= pool.pages}


def _repeated(counts: Counter[int]) -> set[int]:
    return {page for page, count in counts.items() if count > 1}


def _rows(pool: Pool, pages: set[int], due: str, actual: str) -> list[tuple[object, str, str]]:
    named = sorted(pages)[: properties.MOST_DIFFERENCES]
    return [(subjects.page(pool.label, page), due, actual) for page in named]
