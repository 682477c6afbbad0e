"""Lists the pages of each kind of tree, and the sizes that it reports."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcheck.errors import CheckError
from kvcheck.layers.allocator.engine import on_host
from kvcheck.layers.cache.reading import pages_of_node
from kvcheck.targets.sglang.cache.api import spelling
from kvcheck.targets.sglang.host_pools import host_slots
from kvoracle import Geometry, Variant
from kvoracle.cache.snapshot import CachedPage

_NodeReader = Callable[[Any, bytes], Sequence[CachedPage]]


def python_pages(tree: Any, geometry: Geometry, along: bytes | None = None) -> list[CachedPage]:
    size = geometry.page_size

    def of_unified(node: Any, prefix: bytes) -> Sequence[CachedPage]:
        # The full pool's component comes first, and with one pool it stands for both.
        sides = 0, 0 if geometry.mamba else -1
        full, swa = (node.component_data[tree.tree_components[side]] for side in sides)
        if full.value is None:  # It is on the host alone.
            return ()
        live = swa.value is not None
        return pages_of_node(
            prefix,
            on_host(full.value),
            size,
            live=live,
            full_locked=full.lock_ref > 0,
            swa_locked=swa.lock_ref > 0,
            peers=on_host(swa.value) if live and swa is not full else (),
        )

    def of_hybrid(node: Any, prefix: bytes) -> Sequence[CachedPage]:
        locks = {"full_locked": node.full_lock_ref > 0, "swa_locked": node.swa_lock_ref > 0}
        return pages_of_node(
            prefix, on_host(node.value), size, live=not node.swa_tombstone, **locks
        )

    def of_one_pool(node: Any, prefix: bytes) -> Sequence[CachedPage]:
        slots, locked = on_host(node.value), node.lock_ref > 0
        return pages_of_node(prefix, slots, size, live=True, full_locked=locked, swa_locked=locked)

    readers: dict[str, _NodeReader] = {
        "component_data": of_unified,
        "swa_tombstone": of_hybrid,
        "lock_ref": of_one_pool,
    }
    read = readers[spelling(tree.root_node, *readers)]
    return [page for node, prefix in nodes(tree, along) for page in read(node, prefix)]


def host_pages(tree: Any, geometry: Geometry) -> list[CachedPage]:
    """Of a unified tree with the Python core."""
    size, pages = geometry.page_size, list[CachedPage]()
    above_a_lock: set[Any] = set()
    for node, prefix in reversed(list(nodes(tree))):
        full, swa = (node.component_data[tree.tree_components[side]] for side in (0, -1))
        is_above = node in above_a_lock
        if is_above or full.host_lock_ref or swa.host_lock_ref:
            above_a_lock.add(node.parent)
        # Such a node is kept with no count of its own: under write-through the host evicts only
        # leaves, and it never evicts peers that the device has locked.
        locked = full.host_lock_ref > 0 or (is_above and not tree.is_write_back)
        locked |= getattr(node, "load_back_pending_id", None) is not None
        swa_locked = swa.host_lock_ref > 0 or (
            is_above and swa.value is not None and swa.lock_ref > 0
        )
        peers = host_slots(swa.host_value if geometry.hybrid else None, size)
        pages += pages_of_node(
            prefix,
            host_slots(full.host_value, size),
            size,
            live=len(peers) > 0 or not geometry.hybrid,
            full_locked=locked,
            swa_locked=swa_locked if geometry.hybrid else locked,
            peers=peers,
        )
    return pages


def prefix_of(node: Any) -> bytes:
    above = prefix_of(node.parent) if node.parent.parent else b""
    return above + _tokens_of(node.key, is_first=not above)


def nodes(tree: Any, along: bytes | None = None) -> Iterator[tuple[Any, bytes]]:
    """Each with its prefix, and before its children. With `along`, those that begin on it."""
    stack = [(child, b"") for child in tree.root_node.children.values()]
    while stack:
        node, above = stack.pop()
        prefix = above + _tokens_of(node.key, is_first=not above)
        if along is None or along.startswith(prefix[: len(above) + 1]):
            yield node, prefix
        if along is None or along.startswith(prefix):
            stack += [(child, prefix) for child in node.children.values()]


def _tokens_of(key: Any, is_first: bool) -> bytes:
    """A bigram key lists pairs, each of which begins with the token that ends the one before."""
    if isinstance(raw := getattr(key, "token_ids", None), array):  # Far quicker than its iterator.
        shift = int(key.is_bigram)
        return np.asarray(raw)[shift * (not is_first) : len(key) + shift].astype(np.uint8).tobytes()
    if not (key := list(key)) or isinstance(key[0], int):
        return bytes(key)
    return bytes(key[0][:is_first]) + bytes(second for _, second in key)


def no_keys(geometry: Geometry) -> NDArray[np.uint8]:
    """For `rust_pages`: by slot, its token, and for a bigram key the next one."""
    return np.zeros((2, (geometry.pages + 1) * geometry.page_size), np.uint8)


def rust_pages(core: Any, geometry: Geometry, keys: NDArray[np.uint8]) -> list[CachedPage]:
    """The Rust core shows no nodes and no keys, only chains of slots.

    So a slot stands for the token that was last written to it, which `keys` gives. A wrong key
    then shows at the next match, and not at once.
    """
    size, walk = geometry.page_size, core.walk_for_kv_canary(False, False)
    slots, positions = on_host(walk.slot_indices), on_host(walk.positions)
    previous, ends = on_host(walk.prev_slot_indices), np.flatnonzero(positions % size == size - 1)

    def pages_that_are(*, unlocked: bool, live: bool) -> NDArray[np.bool_]:
        is_listed = np.zeros(keys.shape[1], bool)
        is_listed.put(on_host(core.walk_for_kv_canary(unlocked, live).slot_indices), True, "clip")
        return is_listed.take(slots[ends], mode="clip")

    swa_locked = locked = ~pages_that_are(unlocked=True, live=False)
    live = np.ones(len(ends), bool)
    if geometry.hybrid:
        live = pages_that_are(unlocked=False, live=True)
        swa_locked = live & ~pages_that_are(unlocked=True, live=True)

    # Pages that follow one another, and are alike, stand for a node.
    flags, starts = np.stack([live, locked, swa_locked], axis=1), ends + 1 - size
    goes_on = (previous[starts[1:]] == slots[ends[:-1]]) & (flags[1:] == flags[:-1]).all(axis=1)
    firsts = [0, *(np.flatnonzero(~goes_on) + 1).tolist(), len(ends)] if len(ends) else []
    pages: list[CachedPage] = []
    for first, stop in pairwise(firsts):
        start, own = starts[first], slots[starts[first] : ends[stop - 1] + 1]
        above = keys[0].take(own[: geometry.bigram], mode="clip").tobytes()
        if positions[start]:
            if not len(parents := np.flatnonzero(slots[ends[:first]] == previous[start])):
                raise CheckError("SGLang's Rust core does not list its slots depth first")
            above = pages[parents[-1]].prefix
        prefix = above + keys[int(geometry.bigram)].take(own, mode="clip").tobytes()
        state = dict(zip(("live", "full_locked", "swa_locked"), flags[first].tolist(), strict=True))
        pages += pages_of_node(prefix, own, size, **state)
    return pages


def sizes(tree: Any, variant: Variant) -> dict[str, int]:
    """Those that SGLang's scheduler reads for this variant."""
    allocator = tree.token_to_kv_pool_allocator
    if variant is Variant.SINGLE:
        return {
            "full_available": allocator.available_size(),
            "full_evictable": tree.evictable_size(),
            "full_protected": tree.protected_size(),
        }
    if hasattr(tree, "window_evictable_size"):
        (window,) = allocator.window_pool_names()
        evictable = tree.window_evictable_size(window)
        protected = tree.window_protected_size(window)
    else:
        evictable, protected = tree.swa_evictable_size(), tree.swa_protected_size()
    swa = {"available": allocator.swa_available_size(), "evictable": evictable}
    swa["protected"] = protected
    if variant is Variant.PURE_SWA:  # The oracle calls the only pool the full one.
        return {f"full_{name}": size for name, size in swa.items()}
    return {
        "full_available": allocator.full_available_size(),
        "full_evictable": tree.full_evictable_size(),
        "full_protected": tree.full_protected_size(),
        **{f"swa_{name}": size for name, size in swa.items()},
    }
