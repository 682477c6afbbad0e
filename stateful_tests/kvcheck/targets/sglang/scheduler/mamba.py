"""The state slots that a forward step reads and writes, in the oracle's terms.

Each of SGLang's slots is a page of two: the recurrent state, and the convolution window.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from kvcheck.layers.scheduler.engine import NotePages
from kvcheck.protocol.scheduler import Cached, Outside, Pool, Row, StateUse
from kvcheck.sync import SyncWatch
from kvcheck.sync.observer import suspended
from kvcheck.targets.sglang.scheduler.messages import name_of
from kvcheck.targets.sglang.scheduler.modules import Modules


class StateSlots:
    def __init__(self, modules: Modules, scheduler: Any, outside: Callable[[], Outside]) -> None:
        self._modules, self._scheduler, self._outside = modules, scheduler, outside
        self._rows = rows = scheduler.req_to_token_pool
        if hasattr(scheduler.token_to_kv_pool_allocator, "state"):
            state = scheduler.token_to_kv_pool_allocator.state
            storage, self._allocator = state.pool, state.slots
        else:
            storage, self._allocator = rows.mamba_pool, rows.mamba_allocator
        self.pool = Pool("state", self._allocator.size, 2)
        storage.copy_from = self._copy  # The scheduler too copies states, outside any step.

    def free(self) -> list[int]:
        return list(self._allocator.free_slots.tolist())

    def of_queued(self) -> dict[str, tuple[Pool, int]]:
        # With a storage, a request that has matched may be waiting for a prefetch, unrefused.
        # It keeps its slot meanwhile. A slot that then leaks shows when the engine is at rest.
        if self._scheduler.enable_hicache_storage:
            return {}
        slots = {req.rid: _listed(req.kv.mamba_pool_idx) for req in self._scheduler.waiting_queue}
        return {name_of(rid): (self.pool, own[0]) for rid, own in slots.items() if own}

    def cached(self) -> Cached:
        core = self._scheduler.tree_cache.tree_core
        with SyncWatch(
            emulate=not self._allocator.free_slots.is_cuda
        ):  # It makes a tensor on "cuda".
            slots = _listed(core.all_mamba_values_flatten())
        return Cached(slots, (), self.pool.page_size * core.mamba_evictable_size())

    def watch_pages(self, note: NotePages) -> None:
        take, free = self._allocator.alloc, self._allocator.free

        def alloc(*args: Any, **kwargs: Any) -> Any:
            if (slots := take(*args, **kwargs)) is not None:
                note("taken", self.pool, _listed(slots))
            return slots

        def noted_free(slots: Tensor, **kwargs: Any) -> Any:
            note("freed", self.pool, _listed(slots))
            return free(slots, **kwargs)

        self._allocator.alloc, self._allocator.free = alloc, noted_free

    def in_step(self, batch: Any, rows: Sequence[Row]) -> Iterator[Row]:
        """As `_maybe_execute_deferred_mamba_cow_and_clear`, then the linear attention layers."""
        is_extend = not batch.forward_mode.is_decode()
        if is_extend and batch.mamba_clear_indices is not None:
            self._outside().clear(self.pool, _both(batch.mamba_clear_indices))
        if is_extend and batch.mamba_cow_src_indices is not None:
            self._copy(batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices)
        mask, targets = _listed(batch.mamba_track_mask), _listed(batch.mamba_track_indices)
        asked = _listed(batch.mamba_track_seqlens) if is_extend else []
        for index, (row, slot) in enumerate(zip(rows, self._working(batch), strict=False)):
            writes = _writes(slot, row.stop, row.stop)
            if any(mask[index : index + 1]):
                lengths = self._tracked(row, asked[index]) if is_extend else (row.stop, row.stop)
                writes += _writes(targets[index], *lengths)
            yield row._replace(states=(StateUse([2 * slot, 2 * slot + 1], writes),))

    def in_verification(
        self, batch: Any, rows: Sequence[Row], accepted: Sequence[int]
    ) -> Iterator[Row]:
        """The state is committed where the accepted drafts end, and tracked at a grid line."""
        self._modules.load("speculative.spec_utils").prepare_mamba_track_for_verify(batch)
        grid = self._modules.context.mamba_track_grid(self._scheduler.page_size)
        targets = _listed(batch.mamba_track_indices) or [-1] * len(rows)
        for row, count, slot, target in zip(
            rows, accepted, self._working(batch), targets, strict=False
        ):
            stop = row.stop - row.drafts + count
            writes = _writes(slot, stop, stop)
            if target >= 0 and (line := stop // grid * grid) > row.start:
                writes += _writes(target, line, line)
            yield row._replace(states=(StateUse([2 * slot, 2 * slot + 1], writes),))

    def _working(self, batch: Any) -> list[int]:
        return _listed(self._rows.get_mamba_indices(batch.req_pool_indices))

    def _tracked(self, row: Row, asked: int) -> tuple[int, int]:
        """The kernel has a state at each chunk's end. One token more asks for an inner one."""
        chunk, count = self._modules.model.mamba_chunk_size, asked - row.start
        state = row.start + count // chunk * chunk if count % chunk else row.stop
        aligned = max(chunk, self._scheduler.page_size)
        return state, row.start + count // aligned * aligned

    def _copy(self, src_indices: Tensor, dst_indices: Tensor) -> None:
        self._outside().copy(self.pool, _both(src_indices), _both(dst_indices))


def _writes(slot: int, state_length: int, window_length: int) -> list[tuple[int, int]]:
    return [(state_length, 2 * slot), (window_length, 2 * slot + 1)]


def _both(slots: Tensor) -> list[int]:
    return [2 * slot + half for slot in _listed(slots) for half in (0, 1)]


def _listed(tensor: Tensor | None) -> list[int]:
    with suspended():
        return [] if tensor is None else tensor.flatten().tolist()
