"""What the cache lockstep sees when kvpool's own contracts are off."""

import math
import random
from types import SimpleNamespace

import pytest

import kvpool
from kvcheck.drivers.sequence import RandomSequence
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.model.configuration import Configuration, Setup, Sizes
from kvcheck.model.trace import Trace
from kvcheck.targets import load_target
from kvcheck.targets.kvpool.cache import BuiltinCache
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import Feature, Geometry, Variant
from kvoracle.cache import commands as c
from kvoracle.cache import oracle as cache_oracle
from kvoracle.properties import Category
from kvoracle.tokens import Tokens
from kvpool.cache.actions import Kind

SHAPES = [(Variant.HYBRID, 1), (Variant.HYBRID, 4), (Variant.SINGLE, 3), (Variant.PURE_SWA, 1)]


def sequences(variant, page_size, cache, device):
    loaded, entropy = LoadedTarget(load_target("builtin", device)), random.Random(0)
    options = ("contracts", "off"), ("cache", cache)
    for _ in range(25):
        configuration = Configuration("cache", variant, page_size, options)
        sequence = RandomSequence(loaded, configuration, SeededChoices(entropy.getrandbits(32)))
        for _ in range(20):
            assert sequence.step() == []
        yield sequence, entropy


@pytest.mark.parametrize("cache", ["radix", "chunk"])
@pytest.mark.parametrize(("variant", "page_size"), SHAPES)
def test_one_corrupted_entry_of_a_live_row_is_caught_at_once(variant, page_size, cache, device):
    corrupted = 0
    for sequence, entropy in sequences(variant, page_size, cache, device):
        lockstep = sequence.lockstep
        oracle, engine = lockstep.oracle, lockstep.engine
        entries = [
            (name, position)
            for name, request in oracle.requests.items()
            for position in range(len(request.row.slots))
            if variant is not Variant.PURE_SWA or position not in oracle.peerless(request.row)
        ]
        if not entries or oracle.in_group:
            continue
        name, position = entropy.choice(entries)
        row = engine.cache.slots(engine.requests[name])
        row[position] = row[position] % (oracle.geometry.pages * page_size) + 1
        (failure,) = lockstep.step(c.Evict(), frozenset())
        assert failure.violation.category is Category.CORRUPTION
        assert f"{name}[{position}]" in str(failure.violation)
        corrupted += 1
    assert corrupted >= 5


@pytest.mark.parametrize(("variant", "page_size"), SHAPES)
def test_every_sequence_drains_to_empty_pools(variant, page_size, device):
    for sequence, _ in sequences(variant, page_size, "radix", device):
        assert not any(sequence.run(0))
        pools, geometry = sequence.lockstep.snapshot().allocator, sequence.lockstep.setup.geometry
        assert (len(pools.free), len(pools.swa_free)) == (geometry.pages, geometry.swa_pages)


def test_an_illegal_free_is_reported_even_where_the_allocator_absorbs_it(monkeypatch):
    def free_by_sets(self, segments):
        for slots, _ in segments:
            kvpool.HybridAllocator.free(self, slots)  # This passes over missing peers.

    monkeypatch.setattr(kvpool.HybridAllocator, "free_segments", free_by_sets)
    always_both = SimpleNamespace(BOTH=Kind.BOTH, FULL_ONLY=Kind.BOTH)
    monkeypatch.setattr("kvpool.cache.reclaimer.Kind", always_both)
    geometry = Geometry(Variant.HYBRID, 2, 4, 4, window=2)
    setup = Setup("cache", geometry, (("contracts", "off"),))
    steps = c.Admit("a", (Tokens(0, 6),)), c.Preallocate("a"), c.Abort("a")
    first, *rest = LoadedTarget(load_target("builtin", "cpu")).replay(Trace(setup, steps)).failures
    assert first.violation.name == "contract.broken"
    assert not any(failure.ends_sequence for failure in (first, *rest))


def large_sequence(**more):
    loaded, sizes = LoadedTarget(load_target("builtin", "cpu")), Sizes(1024, 1024, 32)
    options = (("contracts", "off"),)
    configuration = Configuration("cache", Variant.HYBRID, 16, options, sizes=sizes, **more)
    return loaded, RandomSequence(loaded, configuration, SeededChoices(1))


def test_large_pools_are_compared_whole_only_at_intervals(monkeypatch):
    readings, read_owners = [], cache_oracle.read_owners
    monkeypatch.setattr(
        cache_oracle, "read_owners", lambda *a: readings.append(1) or read_owners(*a)
    )
    _, sequence = large_sequence()
    assert list(sequence.run(450)) == []
    assert len(sequence.lockstep.steps) > 300
    assert len(readings) == 2


@pytest.mark.parametrize("features", [(), (Feature.HOST, Feature.BIGRAM, Feature.OVERLAP)])
def test_a_light_step_reads_only_its_own_path_and_misses_no_page(features, monkeypatch):
    readings, cached_pages = [], BuiltinCache.cached_pages
    monkeypatch.setattr(
        BuiltinCache, "cached_pages", lambda e: readings.append(1) or cached_pages(e)
    )
    _, sequence = large_sequence(features=features, forces_features=True)
    lockstep = sequence.lockstep
    lockstep.light_steps = math.inf
    for _ in range(300):
        assert sequence.step() == []
        assert lockstep.oracle.table == {p.prefix: p for p in cached_pages(lockstep.engine)}
    assert lockstep.oracle.table
    assert len(readings) < len(lockstep.steps) / 2


@pytest.mark.parametrize("length", [100, 500])
def test_a_fault_in_a_light_step_is_found_at_that_step(length, monkeypatch):
    def leaking(engine, request):
        engine.allocator.allocator.alloc(16)
        finish(engine, request)

    finish = BuiltinCache.finish
    monkeypatch.setattr(BuiltinCache, "finish", leaking)
    loaded, sequence = large_sequence()
    [failure] = sequence.run(length)
    assert (failure.violation.name, failure.operation) == ("page.leaked", "finish")
    assert sum(isinstance(step, c.Finish) for step in failure.trace.steps) == 1
    assert len(sequence.lockstep.steps) > len(failure.trace.steps)
    assert [each.symptom for each in loaded.replay(failure.trace).failures] == [failure.symptom]
