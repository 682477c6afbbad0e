"""The commands of a cache with HiCache, in the order in which SGLang's scheduler would call it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvcheck.layers.cache.engine import HostActivity
from kvcheck.sync.emulated import streams
from kvcheck.targets.sglang.blame import blamed
from kvcheck.targets.sglang.cache import trees
from kvcheck.targets.sglang.cache.copies import Copies
from kvcheck.targets.sglang.cache.engine import SGLangCache
from kvcheck.targets.sglang.cache.server_setup import ServerSetup
from kvcheck.targets.sglang.host_pools import free_host_pages
from kvoracle import AllocatorSnapshot, Geometry
from kvoracle.cache.snapshot import CachedPage, CopyPolicy

IMITATED = (
    "HiCache's streams and events, on which a copy ends when it is awaited or acknowledged",
    "HiCache's host buffers and copy kernels: data tags move by the slots that a kernel is given",
    "a load-back's request, which leaves once the model has waited for each layer",
)
# These follow from SGLang's keeping both tiers in one tree.
_POLICY = CopyPolicy(
    copies_unasked=True,
    caches_at_start=True,
    copies_all_peers=True,
    evicts_before_declining=True,
    drops_without_room=True,
    host_extends_device=True,
)


class SGLangHostCache(SGLangCache):
    copy_policy = _POLICY

    def __init__(self, server: ServerSetup, geometry: Geometry, tree: Any) -> None:
        super().__init__(server, geometry, tree)
        self._controller = controller = tree.cache_controller
        self._host_pools = [entry.host_pool for entry in controller.mem_pool_host.entries]
        self._copies = Copies(tree, streams.current_stream(), server.transfers)
        forward = streams.Stream()
        for fence in vars(controller).keys() & {"load_fence_stream", "write_fence_stream"}:
            setattr(controller, fence, forward)
        tree.load_back_threshold = 1  # The default, 10 tokens, is much of a pool this small.
        self.operations = {
            **self.operations,
            "load_back": "init_load_back",
            "acknowledge": "check_hicache_events",
            "evict_host": "evict_host",
            **({"write_back": "evict"} if tree.is_write_back else {}),
        }

    def why_not(self, command: str, requests: Sequence[str]) -> str | None:
        if self._in_group and command in ("acknowledge", "write_back", "evict_host"):
            return f"SGLang's scheduler gives no {command} inside a free group"
        if command == "preallocate":
            return "SGLang refuses a decode server's radix cache beside a hybrid's host tier"
        most = self._controller.layer_done_counter.num_counters
        if command == "load_back" and len(self._controller.ack_load_queue) >= most:
            return f"SGLang's scheduler never has more than {most} load-backs in flight"
        return super().why_not(command, requests)

    def checkpoint(self, request: str) -> None:
        super().checkpoint(request)
        self._submit_backups()

    def finish(self, request: str) -> None:
        super().finish(request)
        self._submit_backups()

    def free_group_end(self) -> None:
        super().free_group_end()
        self._submit_backups()

    @blamed
    def load_back(self, copy: str, prompt: bytes) -> None:
        """As the admission of a request with that prompt, and the start of its forward pass."""
        tree, api = self._tree, self._api
        self._copies.next_load = copy
        req = api.new_request(copy, prompt, self._geometry.row_length)
        req.init_next_round_input(tree)
        if not req.needs_host_load_back():
            return
        api.lock_match(tree, req)
        api.load_back(tree, req)
        api.unlock_match(tree, req)
        self._controller.layer_done_counter.set_consumer(tree.ready_to_load_host_cache())
        for layer in range(1 + self._geometry.hybrid):
            self.allocator.allocator.get_kvcache().get_key_buffer(layer)

    def write_back(self, copy: str) -> None:
        """SGLang writes back only as it evicts, and has ended the copy when that returns."""
        self.evict(1, 0)

    @blamed
    def acknowledge(self, copy: str) -> None:
        self._copies.complete(copy)
        self._tree.check_hicache_events()

    @blamed
    def evict_host(self, full_tokens: int, swa_tokens: int) -> None:
        for component, tokens in zip(
            self._tree.tree_components, (full_tokens, swa_tokens), strict=False
        ):
            if tokens:
                self._tree.evict_host(tokens, component)

    def host_activity(self) -> HostActivity:
        sides = zip(("full", "swa"), self._host_pools, strict=False)
        sizes = {f"{side}_available": pool.available_size() for side, pool in sides}
        in_flight, awaited = self._copies.read()
        return HostActivity(sizes, in_flight, tuple(awaited))

    def host_contents(self, whole: bool) -> tuple[AllocatorSnapshot, Sequence[CachedPage]]:
        geometry, pages = self._geometry, trees.host_pages(self._tree, self._geometry)
        free = list(map(free_host_pages, self._host_pools))
        if not geometry.hybrid:
            return AllocatorSnapshot(free[0]), pages
        # The host has no mapping but the tree's own record.
        mapping = np.zeros((geometry.host_pages + 1) * geometry.page_size + 1, np.int64)
        mapping[-1] = -1
        for page in pages if whole else ():
            if page.slots and page.peers:
                mapping.put(page.slots, page.peers, mode="clip")
        return AllocatorSnapshot(free[0], free[1], mapping), pages

    @blamed
    def _submit_backups(self) -> None:
        """Later releases hold them back until a batch's results have all been processed."""
        if not self._in_group and hasattr(self._tree, "flush_pending_backups"):
            self._tree.flush_pending_backups()
