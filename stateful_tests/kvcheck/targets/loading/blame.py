"""Tells an exception of an engine's, which is a finding, from one of the adapter's."""

import traceback
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from kvcheck.errors import CheckError, one_line
from kvcheck.lockstep.source_lines import line_of
from kvcheck.targets.loading.project import Project
from kvcheck.targets.loading.stepped_loop import LoopEnded

P = ParamSpec("P")
R = TypeVar("R")

# These fail on any engine's behalf: the device under its tensors, and its kernels.
_DEVICE = "kvcheck.sync.", "kvcheck.targets.triton."


class Blame:
    """A decorator that lets out only the engine's own exceptions. The rest become CheckError."""

    def __init__(self, project: Project, on_its_behalf: tuple[str, ...] = ()) -> None:
        self._project, self._on_its_behalf = project, _DEVICE + on_its_behalf

    def __call__(self, command: Callable[P, R]) -> Callable[P, R]:
        @wraps(command)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return command(*args, **kwargs)
            except (CheckError, LoopEnded):
                raise
            except Exception as error:
                if where := self._our_line(error):
                    message = f"kvcheck's adapter does not fit this {self._project.title}"
                    raise CheckError(f"{message}: {one_line(error)} (at {where})") from error
                raise
            except BaseException as error:
                if type(error).__name__ != "PanicException":
                    raise
                # A Rust panic is no Exception, and would take the worker down with it.
                panic = RuntimeError(f"the Rust core panicked: {error}")
                raise panic.with_traceback(error.__traceback__) from None

        return run

    def _our_line(self, error: Exception) -> str | None:
        """Of the frames that are ours or the engine's, the innermost, if it is ours."""
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            module = f"{frame.f_globals.get('__name__')}."
            if module.startswith(f"{self._project.name}."):
                return None
            if module.startswith("kvcheck.") and not module.startswith(self._on_its_behalf):
                return str(line_of(frame, line))
        return None
