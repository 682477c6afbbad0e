"""Judges each free that a cache asks of its allocator, even one that the allocator ignores."""

import sys
from collections.abc import Callable
from typing import Any

from kvcheck.layers.allocator.engine import AllocatorEngine
from kvcheck.lockstep.source_lines import line_of
from kvcheck.sync.observer import suspended
from kvoracle import AllocatorSnapshot, Geometry, Variant, Violation, properties, subjects
from kvoracle import commands as c
from kvoracle.cache.frees import judge_free

Read = Callable[[], AllocatorSnapshot]
OnFree = Callable[[c.Side, list[int]], None]  # For each on the allocator itself, before it runs.


class CallSpy:
    """Only the outermost call counts: how an allocator uses its own parts is its business."""

    def __init__(self, engine: AllocatorEngine, on_free: OnFree = lambda side, slots: None) -> None:
        self.on_free = on_free
        self.violations: list[Violation] = []
        self._engine = engine
        self._inside = False

    def watch(self, geometry: Geometry) -> None:
        engine = self._engine
        allocator, size = engine.allocator, geometry.page_size
        label = "SWA" if geometry.variant is Variant.PURE_SWA else "full"
        self._watch(allocator, label, geometry, lambda: engine.snapshot(geometry.variant)[0])
        allocator.free_group_end = self._hide_inner_calls(allocator.free_group_end)
        if not geometry.hybrid:
            return
        # A cache may free through an inner pool and edit the mapping itself. That pool then is
        # a single one, and only the ownership of its pages can be judged.
        for pool, label, pages in (
            (allocator.full_attn_allocator, "full", geometry.pages),
            (allocator.swa_attn_allocator, "SWA", geometry.swa_pages),
        ):
            self._watch(pool, label, Geometry(Variant.SINGLE, size, pages), self._reader(pool))

    def _reader(self, pool: Any) -> Read:
        return lambda: AllocatorSnapshot(self._engine.free_pages(pool))

    def _watch(self, pool: Any, label: str, geometry: Geometry, read: Read) -> None:
        for kind in (kind for kind in c.FREES if hasattr(pool, kind.verb)):
            self._wrap(pool, kind, label, geometry, read)

    def _wrap(
        self, owner: Any, kind: type[c.AnyFree], label: str, geometry: Geometry, read: Read
    ) -> None:
        method = self._hide_inner_calls(getattr(owner, kind.verb))

        def judged(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return method(*args, **kwargs)
            if not args:  # The slots, under whichever name this allocator gives them.
                args = (kwargs.pop(next(name for name in kwargs if name != "start_pos")),)
            segments = list(args[0]) if kind.shape is c.Shape.SEGMENTS else None
            with suspended():
                tensors = [args[0]] if segments is None else [x for x, _ in segments]
                slots = [slot for tensor in tensors for slot in tensor.flatten().tolist()]
                broken = judge_free(geometry, kind, slots, read())
                if owner is self._engine.allocator:
                    self.on_free(kind.side, slots)
            for contract, offenders in broken:
                call = subjects.source(line_of(sys._getframe(1)))
                subject = call.reworded(f"{kind.verb} at {{}}", pool=label, slots=tuple(offenders))
                row = subject, contract, f"broken by slots {offenders}"
                self.violations.append(properties.ContractBroken([row]))
            return method(args[0] if segments is None else segments, *args[1:], **kwargs)

        setattr(owner, kind.verb, judged)

    def _hide_inner_calls(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            outer, self._inside = self._inside, True
            try:
                return method(*args, **kwargs)
            finally:
                self._inside = outer

        return call
