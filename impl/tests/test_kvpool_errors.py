"""Bad arguments get one line that names the cause, and change nothing."""

import pytest
import torch

from kvpool import HybridAllocator, PoolAllocator, PureSWAAllocator

BAD_CONSTRUCTIONS = [
    (lambda: PoolAllocator(0), ValueError, "size must be at least 1"),
    (lambda: PoolAllocator(4.0), TypeError, "size must be an int"),
    (lambda: PoolAllocator(True), TypeError, "size must be an int"),
    (lambda: PoolAllocator(6, 4), ValueError, "size must be a multiple of page_size 4"),
    (lambda: PoolAllocator(4, 0), ValueError, "page_size must be at least 1"),
    (lambda: HybridAllocator(8, 6, 4), ValueError, "size_swa must be a multiple"),
    (lambda: PureSWAAllocator(-1), ValueError, "size_swa must be at least 1"),
    (lambda: PoolAllocator(4, device="gpu"), ValueError, "unknown device 'gpu'"),
    (lambda: PoolAllocator(4, device="meta"), ValueError, "unknown device 'meta'"),
    (lambda: PureSWAAllocator(4, 2), TypeError, "device must be a str"),
    (lambda: PoolAllocator(4, check_level="loud"), ValueError, "check_level must be"),
    (lambda: PoolAllocator(4, debug="no"), TypeError, "debug must be a bool"),
]

BAD_CALLS = [
    (lambda a, c: a.alloc(-4), ValueError, "n must be at least 0"),
    (lambda a, c: a.alloc(3), ValueError, "n must be a multiple of page_size 4"),
    (lambda a, c: a.alloc(c([4])[0]), TypeError, "n must be an int, not Tensor"),
    (lambda a, c: a.free([4]), TypeError, "x must be a tensor"),
    (lambda a, c: a.free_swa(c([4]).float()), TypeError, "dtype int32 or int64"),
    (lambda a, c: a.free_full(c([4])[None]), ValueError, "1 dimension, not 2"),
    (lambda a, c: a.free(c([4]).to("meta")), ValueError, "must be on device"),
    (lambda a, c: a.translate_loc_from_full_to_swa(c([4])[0]), ValueError, "at least 1 dimension"),
    (lambda a, c: a.free_segment(c([5]), start_pos=1), ValueError, "start_pos must be a multiple"),
    (lambda a, c: a.free_segment(c([4]), start_pos=-4), ValueError, "start_pos must be at least"),
    (lambda a, c: a.free_segments([(c([8]), 4), (c([4]), 0)]), ValueError, "must ascend"),
    (lambda a, c: a.free_segments([(c([4]), 0), (c([4]), 0)]), ValueError, "not overlap"),
    (lambda a, c: a.free_segments([c([4, 5])]), TypeError, "pair"),
    (lambda a, c: a.free_segments(c([4])), TypeError, "pairs, not Tensor"),
    (lambda a, c: a.set_full_to_swa_mapping(c([4, 5]), c([8])), ValueError, "swa has length 1"),
    (lambda a, c: c.extend(a, [0], [4], [-1, -1]), ValueError, "last_loc has length 2"),
    (lambda a, c: c.extend(a, [4, 0], [3, 4], [7, -1]), ValueError, "not 4 and 3"),
    (lambda a, c: c.extend(a, [-1], [3], [-1]), ValueError, "not -1 and 3"),
    (
        lambda a, c: a.alloc_extend(*c.extend_arguments([0], [4], [-1])[:-1], 5),
        ValueError,
        "extend_num_tokens is 5",
    ),
    (lambda a, c: c.decode(a, [0], [-1]), ValueError, "at least 1 to decode"),
    (lambda a, c: c.tail(a, 4, 5), ValueError, "swa_tail_len 5 exceeds"),
    (lambda a, c: c.tail(a, 6, 3), ValueError, "starts the tail at 3"),
    (
        lambda a, c: a.alloc_extend_swa_tail(*c.extend_arguments([0, 0], [1, 1], [-1, -1]), 0),
        ValueError,
        "one request, not 2",
    ),
    (
        lambda a, c: a.alloc_extend_swa_tail(*c.extend_arguments([1], [4], [4]), 0),
        ValueError,
        "prefix must be a multiple",
    ),
    (lambda a, c: a.free_group_end(), RuntimeError, "without free_group_begin"),
]


@pytest.mark.parametrize(("construct", "error", "cause"), BAD_CONSTRUCTIONS)
def test_bad_constructions(construct, error, cause):
    with pytest.raises(error, match=cause) as raised:
        construct()
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(("misuse", "error", "cause"), BAD_CALLS)
def test_bad_calls(call, misuse, error, cause):
    hybrid = HybridAllocator(16, 16, 4, call.device)
    hybrid.alloc(8)
    before = call.state(hybrid)
    with pytest.raises(error, match=cause) as raised:
        misuse(hybrid, call)
    assert "\n" not in str(raised.value)
    assert call.state(hybrid) == before


def test_cuda_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="needs a GPU"):
        PoolAllocator(4, device="cuda")


def test_a_bad_level_in_the_environment(monkeypatch):
    monkeypatch.setenv("KVPOOL_INVARIANT_CHECK", "3")
    with pytest.raises(ValueError, match="KVPOOL_INVARIANT_CHECK must be"):
        PoolAllocator(4)


def test_a_nested_group_loses_nothing(call):
    hybrid = HybridAllocator(4, 4, 2, call.device)
    hybrid.free_group_begin()
    hybrid.free(hybrid.alloc(4))
    with pytest.raises(RuntimeError, match="do not nest"):
        hybrid.free_group_begin()
    assert hybrid.available_size() == 0
    hybrid.free_group_end()
    assert hybrid.available_size() == 4


def test_the_all_swa_allocator_refuses_what_needs_two_pools(call):
    pure = PureSWAAllocator(4, call.device)
    with pytest.raises(NotImplementedError, match="cannot be edited"):
        pure.set_full_to_swa_mapping(call([1]), call([2]))
    with pytest.raises(NotImplementedError, match="cannot be edited"):
        pure.clear_full_to_swa_mapping(call([1]))
    with pytest.raises(NotImplementedError, match="alloc_extend_swa_tail"):
        call.tail(pure, 2, 1)


@pytest.mark.parametrize("parent", [PoolAllocator, HybridAllocator, PureSWAAllocator])
def test_free_swa_needs_a_free_full_of_its_own(parent):
    half = {"free_swa": lambda self, x: None}
    with pytest.raises(TypeError, match="Child defines free_swa without free_full"):
        type("Child", (parent,), half)
    with pytest.raises(TypeError, match="Child defines free_swa without free_full"):
        type("Child", (type("Mixin", (), half), parent), {})
    type("Child", (parent,), {**half, "free_full": lambda self, x: None})
    type("Child", (parent,), {})
