"""The one way into a target's code: under the sync watch, with its exceptions caught."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from packaging.specifiers import SpecifierSet
from torch import Tensor

from kvcheck.errors import CheckError, one_line
from kvcheck.lockstep.bounds import take_out_of_bounds
from kvcheck.lockstep.source_lines import raising_line
from kvcheck.sync import Sync, SyncWatch, versions
from kvcheck.sync.emulated import pinned, streams
from kvoracle import subjects
from kvoracle.properties import CrashException, StreamUnordered
from kvoracle.subjects import SourceLine


class Monitor:
    def __init__(self, device: str | None, torch_pin: SpecifierSet | None = None) -> None:
        """With no device the engine is on plain CPU tensors, and no sync or launch is seen."""
        self.watches = device is not None
        self.keeps_steps = True  # Whether the journal keeps them, which costs time.
        self.runs_late = device == "cpu"  # Whether copies that do not block take their time.
        self._torch_pin = torch_pin or SpecifierSet()
        self.watch = SyncWatch(emulate=device != "cuda")
        self.place: Callable[[NDArray[Any]], Tensor] = (
            self.watch.place if device else torch.from_numpy
        )
        self.operation = ""  # The target's method that was called last.
        self.is_calling = False
        self.syncs: list[tuple[str, Sync]] = []  # Each with the method in which it happened.
        self.out_of_bounds: list[tuple[str, SourceLine, str]] = []  # Likewise, and the access.

    def call(self, operation: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.operation, self.is_calling = operation, True
        try:
            if not self.watches:
                return function(*args, **kwargs)
            with pinned.late(self.runs_late) as rewritten, self.watch:
                result = function(*args, **kwargs)
        except CheckError:
            raise
        except Exception as error:
            row = subjects.source(raising_line(error)), "no exception", one_line(error)
            raise CrashException([row]) from error
        finally:
            self.is_calling = False
            if self.watch.syncs or self.watch.older_torch_syncs:
                self.syncs += [(operation, sync) for sync in self._take_syncs()]
            self.out_of_bounds += [(operation, *access) for access in take_out_of_bounds()]
        if rewritten:
            lines = (SourceLine(each.file, each.line, each.function) for each in rewritten)
            raise StreamUnordered(
                (subjects.source(line), "an upload's source kept", "rewritten") for line in lines
            )
        return result

    def build(self, what: str, function: Callable[..., Any], *args: Any) -> Any:
        """Start-up may wait for the device, and if it fails there is nothing to check."""
        pinned.restart()
        streams.restart()
        try:
            return self.call("", function, *args)
        except (CrashException, StreamUnordered) as crash:
            where, _, error = crash.differences[0]
            raise CheckError(f"cannot build {what}: {error} (at {where})") from crash.__cause__
        finally:
            self.syncs.clear()
            self.out_of_bounds.clear()

    def _take_syncs(self) -> list[Sync]:
        """Syncs on the installed or the pinned torch, with a note where only one would wait."""
        watch, pinned = self.watch, versions.oldest_allowed(self._torch_pin)
        syncs = []
        for sync in (*watch.syncs, *watch.older_torch_syncs):
            if sync.until is None or sync.until > max(pinned, versions.INSTALLED):
                syncs.append(sync)
            elif sync.until > min(pinned, versions.INSTALLED):
                note = f"only before torch {sync.until}: the target pins torch{self._torch_pin}"
                note += f", and {versions.INSTALLED} is installed"
                syncs.append(replace(sync, operation=f"{sync.operation}, {note}"))
        watch.syncs.clear()
        watch.older_torch_syncs.clear()
        return syncs
