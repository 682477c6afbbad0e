"""The `no_syncs` fixture's value."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import pytest

from kvcheck.sync import SyncWatch


class NoSyncs:
    """The watch is on from set-up to teardown, so that "cuda" exists even without a GPU."""

    def __init__(self, device: str | None) -> None:
        self.watch = SyncWatch(emulate=None if device is None else device == "cpu")
        self._starts: list[int] = []  # Of the open blocks, in the watch's list.
        self._has_blocks = False

    def __enter__(self) -> Self:
        self._has_blocks = True
        self._starts.append(len(self.watch.syncs))
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        start = self._starts.pop()
        if kind is None:
            self._judge(start)

    @contextmanager
    def whole_test(self) -> Iterator[None]:
        start, self._has_blocks = len(self.watch.syncs), False
        yield
        if not self.watch.launches and not self.watch.syncs:
            warnings.warn('no_syncs checked nothing: no tensor was on "cuda"', stacklevel=1)
        if not self._has_blocks:
            self._judge(start)

    def _judge(self, start: int) -> None:
        if syncs := self.watch.syncs[start:]:
            pytest.fail("\n".join(dict.fromkeys(map(str, syncs))), pytrace=False)
