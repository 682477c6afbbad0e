import gc

import pytest
import torch

from kvpool import HybridAllocator


def storages_of(root):
    found, seen, stack = {}, set(), [root]
    while stack:
        item = stack.pop()
        if isinstance(item, torch.Tensor):
            found[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            stack += gc.get_referents(item)
    return found


@pytest.mark.parametrize("check_level", ["off", "strict"])
@pytest.mark.parametrize("page_size", [1, 16])
def test_state_beyond_the_mapping_is_at_most_32_bytes_a_page(page_size, check_level, device):
    size = 4096 * page_size
    allocator = HybridAllocator(size, size, page_size, device, check_level=check_level)
    before = storages_of(allocator)
    allocator.free(allocator.alloc(size // 2))
    allocator.free_segment(allocator.alloc(size), start_pos=0)
    assert storages_of(allocator) == before  # Updated in place.
    del before[allocator.full_to_swa_index_mapping.data_ptr()]
    assert 8 <= sum(before.values()) / (2 * 4096) <= 32
