"""Where each of the planner's groups keeps its tags in a block, as slots of the oracle's one pool.

All groups overlay the same bytes, so each begins at a block's first slot. A draft layer is another
layer of its group, and follows that group's tokens. A Mamba block has the recurrent state first,
and then the convolution window as it stands after each token of a speculative step.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcheck.protocol import scheduler as p
from kvcheck.targets.vllm.model import Kind, Layer

Tables = Sequence[Sequence[int]]  # Block ids, for each of vLLM's groups.


class Place(NamedTuple):
    group: int  # vLLM's number for it.
    block_size: int
    offset: int = 0  # Of its first slot in a block.


class Layout:
    def __init__(self, plan: Any, layers: Mapping[str, Layer], speculation: Any) -> None:
        """`plan` is the `KVCacheConfig`. The planner may merge, reorder and enlarge."""
        self.attention: list[Place] = []
        self.mamba: list[Place] = []
        kinds = []
        for index, group in enumerate(plan.kv_cache_groups):
            own = {layers[name] for name in group.layer_names}
            # Layers of several kinds share a table only if it keeps everything.
            layer = own.pop() if len(own) == 1 else Layer(Kind.FULL)
            place = Place(index, getattr(group, "kv_cache_spec", group).block_size)
            (self.mamba if layer.kind is Kind.MAMBA else self.attention).append(place)
            kinds += [] if layer.kind is Kind.MAMBA else [layer]
        self.group_count = len(plan.kv_cache_groups)
        self.drafts: int = speculation.num_speculative_tokens if speculation else 0
        has_draft_layer = speculation is not None and speculation.method == "eagle"
        full = [
            at for at, layer in zip(self.attention, kinds, strict=True) if layer.kind is Kind.FULL
        ]
        self.draft_layers = [at._replace(offset=at.block_size) for at in full[:has_draft_layer]]

        ends = [at.offset + at.block_size for at in (*self.attention, *self.draft_layers)]
        self.stride = max([*ends, 2 + self.drafts if self.mamba else 1])
        self.pool = pool = p.Pool("KV", plan.num_blocks - 1, self.stride)  # Block 0 is null.
        self.groups: list[p.Group] = [
            *(_group(pool, *both) for both in zip(kinds, self.attention, strict=True)),
            *(p.Recurrent(pool) for _ in self.mamba),
            *(p.DraftLayer(pool) for _ in self.draft_layers),
        ]

    def slots(self, places: Sequence[Place], tables: Tables) -> tuple[NDArray[np.int64], ...]:
        """By position."""
        stride = self.stride
        return tuple(_slots(tuple(tables[g]), stride, size, offset) for g, size, offset in places)

    def whole(self, blocks: Sequence[int]) -> list[int]:
        return [block * self.stride + slot for block in blocks for slot in range(self.stride)]


def _group(pool: p.Pool, layer: Layer, place: Place) -> p.Group:
    if layer.kind is Kind.FULL:
        return p.FullAttention(pool, block_size=place.block_size)
    kind = p.SlidingWindow if layer.kind is Kind.WINDOW else p.ChunkedLocal
    return kind(pool, layer.reach, block_size=place.block_size)


@lru_cache(256)  # A table seldom changes from one step to the next.
def _slots(blocks: tuple[int, ...], stride: int, size: int, offset: int) -> NDArray[np.int64]:
    return (np.array(blocks, np.int64)[:, None] * stride + np.arange(offset, offset + size)).ravel()
