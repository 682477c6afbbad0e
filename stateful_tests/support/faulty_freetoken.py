"""FreeToken with its checkpoint fault avoided, and faults planted: kvcheck run faulty_freetoken:X

Each patches the release that it loads, so a process has room for one.
"""

import torch

from direct.freetoken_loop import avoid_the_fault
from kvcheck.targets.freetoken import PROJECT as FREETOKEN
from kvcheck.targets.freetoken.engine import FreeToken
from kvcheck.targets.loading.release import load_release


class Mended(FreeToken):
    def __init__(self):
        super().__init__(load_release(FREETOKEN, "freetoken==0.2.1"))
        avoid_the_fault(self._release)


class Planted(Mended):
    """One fault for the allocator, and one for the layers above it."""

    def __init__(self):
        super().__init__()
        module = self._release.module

        # A free forgets a page, in the pool that the allocator layer drives alone.
        manager = module("scheduler.cache").CacheManager
        free = manager._free
        manager._free = lambda self, slots: free(self, slots[len(self.page_table) == 0 :])

        # The plain tree never unlocks.
        tree = module("kvcache.radix_cache").RadixPrefixCache
        lock = tree.lock_handle
        tree.lock_handle = lambda self, handle, unlock=False: unlock or lock(self, handle)


class PlantedInTheLoop(Mended):
    """A sampled token is stored by the host's length, which under overlap lags one behind.

    The scheduler's own books stay right, so it shows only in the tokens that the worker is sent.
    """

    def __init__(self):
        super().__init__()
        loop = self._release.module("scheduler.scheduler")
        original = loop._make_write_tuple

        def lagging(batch, device):
            rows, positions = original(batch, device)
            lag = torch.tensor([req.device_len - len(req.input_ids) for req in batch.reqs])
            return rows, positions - lag.pin_memory().to(device, non_blocking=True)

        loop._make_write_tuple = lagging
