"""The back end that launches one Triton kernel a call. Import this only where Triton is."""

from typing import Any

import torch
import triton
from torch import Tensor

from kvpool.backends import kernels
from kvpool.backends.base import Backend
from kvpool.pages import page_heads
from kvpool.plans import DecodePlan, ExtendPlan

_RUNS_IN_A_LAUNCH = 4
_TOKEN_BLOCK, _REQUEST_BLOCK, _PAGE_BLOCK = (
    int(block) for block in (kernels.TOKEN_BLOCK, kernels.REQUEST_BLOCK, kernels.PAGE_BLOCK)
)


def runs_on_host_memory() -> bool:
    """Whether the kernels are interpreted and not compiled."""
    return not isinstance(kernels.fill, triton.JITFunction)


class TritonBackend(Backend):
    def fill(self, start: int, swa_start: int, slot_count: int, peerless_count: int = 0) -> Tensor:
        out = self._ring.buffer.new_empty(slot_count)
        if slot_count:
            arguments = out, *self._pools(start, swa_start), slot_count, peerless_count
            self._launch(kernels.fill, -(-slot_count // _TOKEN_BLOCK), arguments)
        return out

    def extend(self, start: int, swa_start: int, plan: ExtendPlan) -> Tensor:
        if plan.is_gapless:  # This kernel spreads a long prompt over the whole device.
            return self.fill(start, swa_start, plan.token_count)
        out = self._ring.buffer.new_empty(plan.token_count)
        lengths = *_as_int32(plan.prefix_lens), *_as_int32(plan.seq_lens)
        requests = *lengths, *_as_int32(plan.last_loc), plan.token_count
        arguments = out, *self._pools(start, swa_start), *requests
        self._launch(kernels.extend, len(plan.spans), arguments)
        return out

    def decode(self, start: int, swa_start: int, plan: DecodePlan) -> Tensor:
        out = self._ring.buffer.new_empty(plan.batch_size)
        if plan.batch_size:
            requests = *_as_int32(plan.seq_lens), *_as_int32(plan.last_loc), plan.batch_size
            arguments = out, *self._pools(start, swa_start), *requests
            self._launch(kernels.decode, -(-plan.batch_size // _REQUEST_BLOCK), arguments)
        return out

    def release(
        self, runs: list[Tensor], page_count: int, end: int | None, swa_end: int | None
    ) -> None:
        step = self._page_size
        if len(runs) > _RUNS_IN_A_LAUNCH:
            runs, step = [page_heads(runs, step)], 1
        described: list[Any] = []
        stop = 0
        for run in runs:
            pointer, stride = _as_int32(run)
            stop += -(-run.shape[0] // step)
            described += pointer, stride * step, stop
        described += described[-3:] * (_RUNS_IN_A_LAUNCH - len(runs))  # These have no pages.
        pools = self._pools(-1 if end is None else end, -1 if swa_end is None else swa_end)[:-1]
        self._launch(kernels.release, -(-page_count // _PAGE_BLOCK), (*pools, *described))

    def warm_up(self) -> None:
        """Compile each kernel, by a launch that has nothing to do."""
        zeros, pools = self._ring.buffer.new_zeros(1), self._pools(0, 0)
        column = _as_int32(zeros)
        self._launch(kernels.fill, 1, (zeros, *pools, 0, 0))
        self._launch(kernels.extend, 1, (zeros, *pools, *column * 3, 0))
        self._launch(kernels.decode, 1, (zeros, *pools, *column * 2, 0))
        self._launch(kernels.release, 1, (*pools[:-1], *(*column, 0) * _RUNS_IN_A_LAUNCH))

    def _pools(self, place: int, swa_place: int) -> tuple[Any, ...]:
        """A single pool's ring stands in for what it lacks, and is then never touched as that."""
        ring = self._ring
        swa_ring, mapping = (self._swa_ring, self._mapping) if self._hybrid else (ring, ring.buffer)
        places = place, ring.capacity, swa_place, swa_ring.capacity
        return mapping, ring.buffer, swa_ring.buffer, *places, int(self._hybrid)

    def _launch(self, kernel: Any, program_count: int, arguments: tuple[Any, ...]) -> None:
        index = self._device.index
        if index is None or index == torch.cuda.current_device():
            kernel[(program_count,)](*arguments, self._page_size)
            return
        with torch.cuda.device(index):  # Triton launches on the current device.
            kernel[(program_count,)](*arguments, self._page_size)


def _as_int32(vector: Tensor) -> tuple[Any, int]:
    """Return a pointer and a stride that read the low 32 bits of each element."""
    # A lone element may have any stride, and one too large for 32 bits would compile anew.
    stride = vector.stride(0) if vector.shape[0] > 1 else 0
    if vector.dtype is torch.int32:
        return vector, stride
    return triton.reinterpret(vector, torch.int32), 2 * stride
