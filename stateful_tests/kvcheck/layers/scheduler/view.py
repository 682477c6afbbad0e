"""A scheduler's iteration in words, and its state for the HTML page."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from kvcheck.lockstep.view import Owner, Owners, PageUse, Piece, PoolUse, RowUse, StateView, Tier
from kvoracle import AllocatorSnapshot, Geometry, Variant
from kvoracle.scheduler.groups import Pool
from kvoracle.scheduler.observed import Cached, Snapshot
from kvoracle.scheduler.state import SchedulerState, Stage

_VERBS = {Stage.WAITING: "admit", Stage.RETRACTED: "readmit", Stage.MID_PROMPT: "prefill"}
_VERBS |= {Stage.LOADING: "admit", Stage.LOADED: "admit"}


def describe_sizes(state: SchedulerState) -> str:
    """Those that the engine has chosen for itself, and so are not in the trace's header."""
    asked = [pages for pages in (state.geometry.pages, state.geometry.swa_pages) if pages]
    parts = [f"{pool.pages} {pool.label} pages" for pool in state.pools]
    parts = [] if [pool.pages for pool in state.pools] == asked else parts
    parts += [f"a context of {state.terms.context}"] if state.terms.context else []
    return f"the engine has {', '.join(parts)}" if parts else ""


def describe_iteration(state: SchedulerState, has_raised: bool) -> str:
    """Such as "retract b; admit c[4:9]; decode a; a finished"."""
    iteration = state.iteration
    parts = ["flushed"] if iteration.has_flushed else []
    parts += [f"retract {' '.join(iteration.retracted)}"] if iteration.retracted else []
    parts += [f"{iteration.restored} slots from the host"] if iteration.restored else []
    by_verb = defaultdict(list)
    for name, start, stop, stage in iteration.rows:
        verb = _VERBS.get(stage, "decode")
        by_verb[verb].append(name if verb == "decode" else f"{name}[{start}:{stop}]")
        if name in iteration.drafts:
            by_verb[verb].append("({} of {} drafts)".format(*iteration.drafts[name]))
    for load in iteration.loads:
        by_verb["load"].append(f"{load.request}[{load.start}:{load.stop}]")
    for name in iteration.landed:
        by_verb["lose" if state.requests[name].load_has_failed else "land"].append(name)
    parts += [f"{verb} {' '.join(rows)}" for verb, rows in by_verb.items()]
    parts += [f"{name} {ending}" for name, ending in iteration.ended]
    parts += ["it raises"] if has_raised else []
    return "; ".join(parts) or ("paused" if state.is_paused else "idle")


def scheduler_view(
    state: SchedulerState,
    snapshot: Snapshot,
    cache: Mapping[Pool, Cached],
    allocator: AllocatorSnapshot | None,
) -> StateView:
    owners: dict[Pool, Owners] = {pool: defaultdict(list) for pool in state.pools}
    for pool in state.pools:
        cached = cache.get(pool, Cached())
        for page in (*cached.evictable, *cached.locked):
            owners[pool][page].append(Owner("cache", ""))
    rows = {}
    for name, tables in snapshot.running.items():
        request = state.requests[name]
        length, pieces = request.computed, []
        for index, (group, table) in enumerate(zip(state.attention, tables, strict=True)):
            size = group.page_tokens
            for start in range(0, min(length, len(table)), size):
                stop, page = min(start + size, length), int(table[start]) // group.pool.page_size
                pieces += [] if index else [Piece(start, stop, page, "own")]
                if page and stop > group.first_read(max(0, length - 1)):
                    owners[group.pool][page].append(Owner("row", name, start, stop))
        for pool, page in request.state_pages:
            owners[pool][page].append(Owner("row", name, max(0, length - 1), length))
        marks = {"prompt": min(length, len(request.prompt)), "computed": length}
        rows[name] = RowUse(pieces, marks)
    for name, request in state.requests.items():
        if (load := request.load) and (name in state.loads or request.stage is Stage.LOADED):
            for group, table in zip(state.attention, load.tables, strict=True):
                for start in range(0, load.stop, size := group.page_tokens):
                    if page := int(table[start]) // group.pool.page_size:
                        owners[group.pool][page].append(Owner("row", name, start, start + size))
    for pool, counts in snapshot.counts.items():  # Such as for drafts, or for a step in flight.
        for page in set(counts.held).difference(owners[pool]):
            owners[pool][page].append(Owner("engine", ""))
    pools = [_pool(pool, Counter(snapshot.free[pool]), owners[pool]) for pool in state.pools]
    mapping = allocator.mapping.copy() if allocator else np.zeros(0, np.int64)
    geometry = state.geometry
    if allocator is None:  # Then no page has a peer.
        geometry = Geometry(Variant.SINGLE, geometry.page_size, state.pools[0].pages)
    return StateView([Tier(geometry, pools, mapping)], rows, {}, in_group=False)


def _pool(pool: Pool, times_free: Counter[int], owners: Owners) -> PoolUse:
    uses = {
        int(page): PageUse(times_free[page], tuple(owners.get(page, ())))
        for page in sorted({*range(1, pool.pages + 1), *times_free, *owners})
    }
    unusual = {p: use for p, use in uses.items() if use != PageUse() or not 0 < p <= pool.pages}
    return PoolUse(pool.label, pool.pages, times_free.total(), unusual)
