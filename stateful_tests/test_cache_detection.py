"""What the cache lockstep sees when kvpool's own contracts are off."""

import random

import pytest

from kvcheck.bench import Bench
from kvcheck.configuration import Configuration
from kvcheck.drivers.walk import Walk
from kvcheck.picks import Picks
from kvcheck.targets import load_target
from kvoracle import Variant
from kvoracle.cache import commands as c
from kvoracle.properties import Category

SHAPES = [(Variant.HYBRID, 1), (Variant.HYBRID, 4), (Variant.SINGLE, 3), (Variant.PURE_SWA, 1)]


def walks(variant, page_size, cache, device):
    bench, entropy = Bench(load_target("builtin", device)), random.Random(0)
    options = ("contracts", "off"), ("cache", cache)
    for _ in range(25):
        configuration = Configuration("cache", variant, page_size, options)
        walk = Walk(bench, configuration, Picks(entropy.randbytes(32)))
        for _ in range(20):
            assert walk.step(Picks(entropy.randbytes(32))) == []
        yield walk, entropy


@pytest.mark.parametrize("cache", ["radix", "chunk"])
@pytest.mark.parametrize(("variant", "page_size"), SHAPES)
def test_one_corrupted_entry_of_a_live_row_is_caught_at_once(variant, page_size, cache, device):
    corrupted = 0
    for walk, entropy in walks(variant, page_size, cache, device):
        lockstep = walk.lockstep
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
    for walk, _ in walks(variant, page_size, "radix", device):
        assert not any(walk.drain())
        pools, geometry = walk.lockstep.snapshot().allocator, walk.lockstep.setup.geometry
        assert (len(pools.free), len(pools.swa_free)) == (geometry.pages, geometry.swa_pages)
