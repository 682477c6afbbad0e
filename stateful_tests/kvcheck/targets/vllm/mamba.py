"""Which blocks a Mamba layer reads and writes, in each cache mode.

A request's state is in one column of its block table, and that after draft j is j columns on.

- "none": the column is 0.
- "align": it is that of the step's last token. `preprocess_state` and `postprocess_state` of
  `MambaHybridModelState`, in `v1/worker/gpu/model_states/mamba_hybrid.py`, move the state there
  and leave a copy at each block's end. Older releases do so in `v1/worker/mamba_utils.py`.
- "all", which only older releases have: the kernel itself writes the state at each block's end.
  It follows `_compute_prefix_caching_block_indices` in `v1/attention/backends/mamba_attn.py`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvcheck.protocol.scheduler import Outside, StateUse
from kvcheck.targets.vllm.batch import RequestState
from kvcheck.targets.vllm.layout import Layout

Checkpoints = Mapping[int, Mapping[str, tuple[int, int]]]  # By group and request: offset, block.


class _Move(NamedTuple):
    request: RequestState
    column: int
    accepted: int  # Drafts, after which the state is taken.
    to_column: int


class Mamba:
    def __init__(self, layout: Layout, mode: str) -> None:
        self._layout, self._mode = layout, mode
        self._block_size = layout.mamba[0].block_size

    def before(self, outside: Outside, stops: Sequence[tuple[RequestState, int]]) -> None:
        moves = []
        for request, stop in stops:
            old = request.state_column
            old = (request.position - 1) // self._block_size if old is None else old
            request.state_column = new = (
                0 if self._mode == "none" else (stop - 1) // self._block_size
            )
            if self._mode == "align" and 0 <= old != new:
                moves.append(_Move(request, old, request.sampled - 1, new))
                request.sampled = 1
        self._move(outside, moves)

    def uses(
        self, name: str, request: RequestState, stop: int, drafts: int, checkpoints: Checkpoints
    ) -> tuple[StateUse, ...]:
        start, column, size = request.position, request.state_column or 0, self._block_size
        source = (start - 1) // size if self._mode == "all" else column
        uses = []
        for group, _, _ in self._layout.mamba:
            table, writes = request.tables[group], list[tuple[int, int]]()
            for draft in range(drafts + 1):
                length = stop - drafts + draft
                writes += ((length, slot) for slot in self._slots(table, column, draft))
            if self._mode == "all":
                for full in range(start // size, column):
                    writes += (((full + 1) * size, slot) for slot in self._slots(table, full, 0))
            if name in checkpoints.get(group, ()):  # Its block is in no table.
                offset, block = checkpoints[group][name]
                writes += ((start + offset, slot) for slot in self._slots([block], 0, 0))
            reads = self._slots(table, source, request.sampled - 1) if start else ()
            uses.append(StateUse(reads, writes))
        return tuple(uses)

    def after(self, outside: Outside, requests: Sequence[RequestState]) -> None:
        """Where the accepted tokens reach a block's end, the state at that end is kept there."""
        moves, size = [], self._block_size
        for request in requests if self._mode == "align" else ():
            column, edge = request.state_column or 0, request.position // size * size
            if (accepted := edge - (request.position - request.sampled + 1)) < 0:
                continue
            if (to_column := edge // size - 1) != column or accepted:
                moves.append(_Move(request, column, accepted, to_column))
            if to_column == column:
                request.sampled = 1
        self._move(outside, moves)

    def _move(self, outside: Outside, moves: Sequence[_Move]) -> None:
        sources: list[int] = []
        targets: list[int] = []
        for request, column, accepted, to_column in moves:
            for group, _, _ in self._layout.mamba:
                sources += self._slots(request.tables[group], column, accepted)
                targets += self._slots(request.tables[group], to_column, 0)
        if moves:
            outside.copy(self._layout.pool, sources, targets)

    def _slots(self, table: Sequence[int], column: int, draft: int) -> tuple[int, int]:
        """Of the recurrent state and the convolution window, after so many drafts."""
        state, window = (table[at] if at < len(table) else 0 for at in (column + draft, column))
        return state * self._layout.stride, window * self._layout.stride + 1 + draft

    def last_state(self, table: Sequence[int], length: int) -> tuple[int, int]:
        """Where a request that starts at `length` looks for its state."""
        return self._slots(
            table, 0 if self._mode == "none" else (length - 1) // self._block_size, 0
        )
