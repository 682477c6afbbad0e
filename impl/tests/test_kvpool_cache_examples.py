"""Worked examples of the caches, at page size 4 and window 6 unless they say otherwise."""

import gc
import re
import weakref
from pathlib import Path

import pytest

from kvpool import ChunkCache, HybridAllocator, PoolAllocator, PureSWAAllocator, RadixCache

TEXT = list(range(100, 164))


@pytest.fixture
def build(device):
    def build(kind=RadixCache, size=64, size_swa=32, page_size=4, window=6, interval=1):
        allocator = HybridAllocator(size, size_swa, page_size, device, check_level="strict")
        return kind(
            allocator, row_count=4, row_length=64, window=window, eviction_interval=interval
        )

    return build


def all_swa(device, size=16):
    allocator = PureSWAAllocator(size, device, check_level="strict")
    return RadixCache(allocator, row_count=4, row_length=64, window=2, eviction_interval=1)


def prefilled(cache, prompt, shielded=False):
    request = cache.admit(prompt, shielded=shielded)
    assert cache.prefill([request]) is not None
    return request


def decode_to(cache, request, length):
    while request.committed < length:
        assert cache.decode([request], [TEXT[request.committed]]) is not None


def peers(cache, slots):
    return cache.allocator.translate_loc_from_full_to_swa(slots).tolist()


def drawn(cache, slots):
    """One character a page: x with peers, a dot without."""
    return "".join(
        "x" if peer else "." for peer in peers(cache, slots)[:: cache.allocator.page_size]
    )


def chain(cache):
    """As `drawn`, for a tree with one branch, whose own record must agree with the mapping."""
    runs = list(cache.cached_runs())
    assert all(set(drawn(cache, run.slots)) == {"x" if run.live else "."} for run in runs)
    return "".join(drawn(cache, run.slots) for run in runs)


def assert_drains(cache, *requests):
    for request in requests:
        cache.abort(request)
    cache.flush()
    allocator = cache.allocator
    size_swa = getattr(allocator, "size_swa", 0)
    assert cache.sizes() == ((allocator.size, size_swa), (0, 0), (0, 0))
    assert allocator.settle_count == 0


def test_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "kvpool-cache.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})


def test_accounting_after_a_checkpoint(build):
    cache = build()
    request = prefilled(cache, TEXT[:21])
    cache.checkpoint(request)
    assert (request.floor, request.protected) == (12, 20)
    assert cache.sizes() == ((40, 20), (0, 0), (20, 8))
    assert_drains(cache, request)


@pytest.mark.parametrize(("kind", "floor"), [(ChunkCache, 16), (RadixCache, 12)])
def test_the_floor_at_frontier_23(build, kind, floor):
    cache = build(kind)
    request = prefilled(cache, TEXT[:23])
    decode_to(cache, request, 24)
    assert request.floor == floor
    assert drawn(cache, cache.slots(request)) == ("." * (floor // 4)).ljust(6, "x")
    assert_drains(cache, request)


def test_the_interval_waits_until_pages_run_out(build):
    cache = build(ChunkCache, size_swa=20, interval=128)
    request = prefilled(cache, TEXT[:4])
    decode_to(cache, request, 20)
    assert request.floor == 0
    decode_to(cache, request, 21)
    assert request.floor == 12


def test_a_checkpoint_protects_all_that_it_inserts(build):
    cache = build()
    request = prefilled(cache, TEXT[:11])
    cache.checkpoint(request)
    cache.checkpoint(request)
    assert (request.floor, request.protected) == (0, 8)
    assert cache.match_length(TEXT) == 8
    assert_drains(cache, request)


def test_a_shield_gives_three_stretches_and_a_match_needs_a_live_window(build):
    cache = build()
    request = prefilled(cache, TEXT[:7], shielded=True)
    decode_to(cache, request, 21)
    cache.finish(request)
    assert chain(cache) == "xx.xx"
    assert [cache.match_length(TEXT[: length + 1]) for length in (20, 19, 16)] == [20, 8, 8]
    assert cache.match_length(TEXT[:8]) == 4
    assert_drains(cache)


def test_speculation_reserves_and_decode_uses_the_spare_slots(build):
    cache = build()
    request, other = prefilled(cache, TEXT[:10]), prefilled(cache, [1, 2, 3, 4])
    [drafts] = cache.reserve([request], 6).tolist()
    cache.commit(request, TEXT[10:11])
    assert (request.committed, request.allocated) == (11, 16)
    assert cache.decode([other, request], [5, TEXT[11]]).tolist()[1] == drafts[1]
    cache.finish(request)
    assert chain(cache) == "xxx"
    assert_drains(cache, other)


def test_duplicates_are_split_at_the_floor(build):
    cache = build(size_swa=64)
    first, second = prefilled(cache, TEXT[:20]), prefilled(cache, TEXT[:20])
    slots = cache.slots(first).tolist()
    cache.finish(first)
    cache.checkpoint(second)
    assert second.floor == 8
    assert cache.slots(second).tolist() == slots
    assert cache.sizes() == ((44, 44), (0, 12), (20, 8))
    assert_drains(cache, second)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("locked", [False, True])
def test_revival_from_the_floor_on(build, locked, grouped):
    cache = build(size_swa=64)
    holder, newcomer = prefilled(cache, TEXT[:25]), prefilled(cache, TEXT[:16])
    cache.checkpoint(holder)
    decode_to(cache, newcomer, 17)
    assert (chain(cache), newcomer.floor) == ("....xx", 8)
    old, own = cache.slots(holder).tolist(), cache.slots(newcomer).tolist()
    own_peers = peers(cache, cache.slots(newcomer))
    if not locked:
        cache.abort(holder)
    full, swa = cache.sizes().available

    if grouped:
        cache.allocator.free_group_begin()
    cache.checkpoint(newcomer)
    if grouped:
        assert cache.sizes().available == (full, swa)
        cache.allocator.free_group_end()

    assert chain(cache) == "..xxxx"
    assert cache.sizes().available == (full + 16, swa)
    assert cache.slots(newcomer).tolist()[:16] == old[:8] + (old if locked else own)[8:16]
    assert peers(cache, cache.slots(newcomer)) == own_peers
    assert_drains(cache, newcomer, *[holder] * locked)


def test_a_lock_holds_its_path_and_one_window_across_splits(build):
    cache = build()
    cache.finish(prefilled(cache, TEXT[:16]))
    long = cache.admit(TEXT)
    assert cache.sizes().protected == (16, 8)
    short = cache.admit(TEXT[:13])
    assert cache.sizes().protected == (16, 12)
    cache.abort(long)
    assert cache.sizes().protected == (12, 8)
    assert cache.evict(64, 64) == (4, 8)
    assert chain(cache) == ".xx"
    assert_drains(cache, short)


def test_a_checkpoint_after_an_early_unlock_holds_peers_again(build):
    cache = build()
    request = prefilled(cache, TEXT[:8])
    cache.checkpoint(request)
    decode_to(cache, request, 13)
    assert not cache.can_unlock_swa(request)
    decode_to(cache, request, 14)
    cache.unlock_swa(request)
    assert cache.evict(swa_tokens=1) == (0, 8)
    cache.checkpoint(request)
    assert chain(cache) == "..x"
    assert cache.sizes().protected == (12, 4)
    assert_drains(cache, request)


def test_eviction_takes_the_leaf_unused_longest(build):
    cache = build(window=8)
    for token in (1, 2, 3):
        cache.finish(prefilled(cache, [token] * 8))
    cache.abort(cache.admit([1] * 9))
    assert cache.evict(1) == (8, 8)
    assert [cache.match_length([token] * 9) for token in (1, 2, 3)] == [8, 0, 8]


def test_a_refusal_changes_nothing_and_an_exact_fit_is_granted(build):
    cache = build()
    cache.finish(prefilled(cache, [1] * 8))
    request = cache.admit(TEXT)
    cache.prefill([request], [20])
    sizes = cache.sizes()
    assert cache.prefill([request], [25]) is None
    assert (request.committed, request.floor, cache.sizes()) == (20, 0, sizes)
    assert cache.prefill([request], [24]) is not None
    assert_drains(cache, request)


@pytest.mark.parametrize("kind", [ChunkCache, RadixCache])
def test_a_prompt_longer_than_the_swa_pool_completes(build, kind):
    cache = build(kind, size_swa=20, window=4)
    request = cache.admit(TEXT[:40])
    while request.prompt_left:
        assert cache.prefill([request], [min(16, request.prompt_left)]) is not None
    cache.finish(request)
    assert_drains(cache)


def test_preallocation_without_a_tree(build):
    cache = build(ChunkCache)
    request = cache.admit(TEXT[:21])
    slots, start, swa_start = cache.preallocate(request)
    assert (start, swa_start, request.floor) == (0, 12, 12)
    assert drawn(cache, slots) == "...xxx"
    assert cache.sizes().available == (40, 20)
    assert_drains(cache, request)


def test_preallocation_may_spend_the_peers_of_its_own_match(build):
    cache = build(size_swa=12)
    cache.finish(prefilled(cache, TEXT[:8]))
    request = cache.admit(TEXT[:23])
    assert cache.preallocate(request)[1:] == (8, 12)
    cache.finish(request)
    assert chain(cache) == "...xx"
    assert cache.match_length(TEXT) == 20
    assert_drains(cache)


@pytest.mark.parametrize(("shielded", "cached"), [(False, 0), (True, 3)])
def test_an_all_swa_cache_stops_at_the_hole(device, shielded, cached):
    cache = all_swa(device, size=8)
    request = prefilled(cache, TEXT[:3], shielded)
    decode_to(cache, request, 20)
    cache.checkpoint(request)
    cache.finish(request)
    assert cache.match_length(TEXT) == cached
    assert_drains(cache)


def test_a_retracted_request_starts_from_its_last_checkpoint(device):
    cache = RadixCache(PoolAllocator(32, 4, device), row_count=1, row_length=32)
    request = prefilled(cache, TEXT[:9])
    cache.checkpoint(request)
    decode_to(cache, request, 15)
    again = cache.admit(cache.retract(request))
    assert (again.matched, again.prompt_left) == (8, 7)
    assert_drains(cache, again)


def deep_cache(device, depth):
    allocator = HybridAllocator(depth, depth, 1, device, check_level="off")
    cache = RadixCache(allocator, row_count=1, row_length=depth + 1, window=1)
    request = cache.admit(range(depth))
    while request.prompt_left:
        cache.prefill([request], [1])
        cache.checkpoint(request)
    cache.finish(request)
    assert sum(1 for _ in cache.cached_runs()) == depth
    return cache


def test_a_tree_10000_nodes_deep_is_matched_and_evicted(device):
    cache = deep_cache(device, 10_000)
    request = cache.admit(range(10_001))
    assert request.matched == 10_000
    assert_drains(cache, request)


def test_a_tree_10000_nodes_deep_is_dropped(device):
    *_, deepest = deep_cache(device, 10_000).cached_runs()
    slots = weakref.ref(deepest.slots)
    del _, deepest
    gc.collect()
    assert slots() is None


def test_runs_can_be_listed_along_one_path(build):
    cache = build()
    for last in (1, 2):
        cache.finish(prefilled(cache, [*TEXT[:4], *[last] * 4]))
    assert len(list(cache.cached_runs())) == 3
    along = cache.cached_runs(along=[*TEXT[:4], *[2] * 5])
    assert [run.tokens for run in along] == [TEXT[:4], [2] * 4]
