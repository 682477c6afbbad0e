"""Judges each free that a cache asks of its allocator, even one that a filter would absorb."""

import sys
from collections.abc import Callable
from typing import Any

from kvcheck.allocator.adapter import AllocatorEngine
from kvcheck.sites import site
from kvcheck.sync.observer import suspended
from kvoracle import AllocatorSnapshot, Geometry, Variant, Violation, properties
from kvoracle import commands as c
from kvoracle.cache.legality import judge_free


class CallSpy:
    """Only the outermost call counts: how an allocator uses its own parts is its business."""

    def __init__(self, engine: AllocatorEngine) -> None:
        self.violations: list[Violation] = []
        self._engine = engine
        self._inside = False

    def watch(self, geometry: Geometry) -> None:
        engine = self._engine
        allocator, size = engine.allocator, geometry.page_size
        for kind in c.RELEASES:
            self._wrap(allocator, kind, geometry, lambda: engine.snapshot(geometry.variant)[0])
        allocator.free_group_end = self._opaque(allocator.free_group_end)
        if not geometry.hybrid:
            return
        # A cache may free through an inner pool and edit the mapping itself. That pool then is
        # a single one, and only the ownership of its pages can be judged.
        for pool, pages in (
            (allocator.full_attn_allocator, geometry.pages),
            (allocator.swa_attn_allocator, geometry.swa_pages),
        ):
            for kind in c.RELEASES:
                self._wrap(pool, kind, Geometry(Variant.SINGLE, size, pages), self._reader(pool))

    def _reader(self, pool: Any) -> Callable[[], AllocatorSnapshot]:
        return lambda: AllocatorSnapshot(self._engine.free_pages(pool))

    def _wrap(
        self,
        owner: Any,
        kind: type[c.Release],
        geometry: Geometry,
        read: Callable[[], AllocatorSnapshot],
    ) -> None:
        if not hasattr(owner, kind.verb):
            return
        method = self._opaque(getattr(owner, kind.verb))

        def judged(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return method(*args, **kwargs)
            if not args:  # The slots, under whichever name this allocator gives them.
                args = (kwargs.pop(next(name for name in kwargs if name != "start_pos")),)
            segments = list(args[0]) if kind.shape is c.Shape.SEGMENTS else None
            with suspended():
                tensors = [args[0]] if segments is None else [x for x, _ in segments]
                slots = [slot for tensor in tensors for slot in tensor.tolist()]
                broken = judge_free(geometry, kind, slots, read())
            for contract, offenders in broken:
                caller = sys._getframe(1)
                where = site(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
                row = f"{kind.verb} at {where}", contract, f"broken by slots {offenders}"
                self.violations.append(properties.ContractBroken([row]))
            return method(args[0] if segments is None else segments, *args[1:], **kwargs)

        setattr(owner, kind.verb, judged)

    def _opaque(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            outer, self._inside = self._inside, True
            try:
                return method(*args, **kwargs)
            finally:
                self._inside = outer

        return call
