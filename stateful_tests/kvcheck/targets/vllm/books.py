"""Reads the scheduler's block pool and the holders of its blocks, and changes nothing."""

from typing import Any

from kvcheck.protocol.scheduler import Counts, Snapshot
from kvcheck.targets.vllm.layout import Layout


class Books:
    def __init__(self, scheduler: Any, layout: Layout) -> None:
        self._scheduler, self._layout = scheduler, layout
        self.block_pool = scheduler.kv_cache_manager.block_pool
        self._managers = scheduler.kv_cache_manager.coordinator.single_type_managers

    def snapshot(self, steps_in_flight: int, has_work: bool) -> Snapshot:
        pool, block_pool = self._layout.pool, self.block_pool
        held = [
            block.block_id
            for manager in self._managers
            for blocks in manager.req_to_blocks.values()
            for block in blocks
            if block.block_id
        ]
        for _, blocks in getattr(self._scheduler, "deferred_frees", ()):
            held += (block.block_id for block in blocks if block.block_id)
        references = [block.ref_cnt for block in block_pool.blocks[1:]]
        counts = Counts(references, held, block_pool.get_num_free_blocks())
        free = {pool: self._free_queue()}
        return Snapshot(free, self.running(), steps_in_flight, {pool: counts}, has_work)

    def running(self) -> dict[str, Any]:
        """The scheduler's own tables, which have the null block for each one given up."""
        layout, tables = self._layout, {}
        for request in self._scheduler.running:
            name = request.request_id
            ids = [[b.block_id for b in m.req_to_blocks.get(name, ())] for m in self._managers]
            tables[name] = layout.slots(layout.attention, ids)
        return tables

    def _free_queue(self) -> list[int]:
        free, block = [], self.block_pool.free_block_queue.fake_free_list_head.next_free_block
        for _ in range(len(self.block_pool.blocks) + 1):  # The links may have formed a ring.
            if block is None or block.next_free_block is None:
                break
            free.append(block.block_id)
            block = block.next_free_block
        return free
