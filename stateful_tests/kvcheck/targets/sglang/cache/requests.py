"""Reads and writes the fields of a `Req`, which move from release to release."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from kvcheck.errors import CheckError
from kvcheck.layers.cache.reading import RowReader
from kvcheck.targets.sglang.cache.api import spelling
from kvoracle.cache.snapshot import Row


class Stage(Enum):
    """Where a request stands in the scheduler's loop."""

    ADMITTED = auto()
    PREFILLED = auto()  # The result of a chunk is still to be processed.
    BETWEEN_CHUNKS = auto()
    RUNNING = auto()
    ABOUT_TO_DECODE = auto()  # Its window has moved for a step that has no slot yet.
    VERIFYING = auto()  # Its drafts are in flight.


@dataclass
class Request:
    req: Any
    shielded: bool
    stage: Stage = Stage.ADMITTED
    prompt_length: int = 0  # After a retraction, with the output so far.
    speculates: bool = False
    _read_row: RowReader = field(default_factory=RowReader)

    @property
    def row_index(self) -> Any:
        return self._get("req_pool_idx")

    @property
    def committed(self) -> int:
        return self.prefix_length if self.row_index is None else int(self._get("kv_committed_len"))

    @property
    def protected(self) -> int:
        return int(self._get("cache_protected_len"))

    @property
    def prefix_length(self) -> int:
        """Where its next chunk starts."""
        req = self.req
        return int(req.prefix_len) if hasattr(req, "prefix_len") else len(req.prefix_indices)

    @property
    def prompt_done(self) -> bool:
        return self.committed >= self.prompt_length

    @property
    def tokens(self) -> list[int]:
        return [*self.req.origin_input_ids, *self.req.output_ids]

    def plan_chunk(self, stop: int) -> None:
        if spelling(self.req, "set_extend_range", "extend_end") == "extend_end":
            self.req.extend_end = stop
        else:
            self.req.set_extend_range(self.prefix_length, stop)

    def raise_shield(self) -> None:
        self._set(self.committed, "window_evict_floor", "swa_evict_floor")

    def accept(self, tokens: bytes) -> None:
        self.req.output_ids.extend(list(tokens))
        self._set(self.committed + len(tokens), "kv_committed_len")

    def matched_slots(self, tree: Any) -> Any:
        if hasattr(self.req, "prefix_len"):
            return tree.prefix_device_indices(self.req)
        return self.req.prefix_indices

    def row(self, tree: Any) -> Row:
        if self.row_index is None:
            slots = self.matched_slots(tree).tolist() if self.prefix_length else []
            return Row(slots, len(slots), self.protected, 0)
        allocated = self._get("kv_allocated_len")
        return Row(
            self._read_row(tree.req_to_token_pool.req_to_token[self.row_index, :allocated]),
            self.committed,
            self.protected,
            self._get("max_evicted_seqlen", "swa_evicted_seqlen"),
            self._get("window_evict_floor", "swa_evict_floor"),
        )

    def _get(self, *names: str) -> Any:
        return getattr(*self._field(names))

    def _set(self, value: int, *names: str) -> None:
        setattr(*self._field(names), value)

    def _field(self, names: tuple[str, ...]) -> tuple[Any, str]:
        for owner in (self.req.kv, self.req):
            for name in names:
                if hasattr(owner, name):
                    return owner, name
        raise CheckError(f"SGLang's Req has no {' or '.join(names)}")
