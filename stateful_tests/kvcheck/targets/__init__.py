"""The engines that can be checked, and how the command line names them.

An engine is a folder here, and its entry in `ENGINES`.
"""

import os
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from kvcheck.errors import CheckError
from kvcheck.targets import freetoken, kvpool, sglang, vllm
from kvcheck.targets.registration import Registration

if TYPE_CHECKING:
    from kvcheck.targets.target import Target

ENGINES = (kvpool.ENGINE, sglang.ENGINE, vllm.ENGINE, freetoken.ENGINE)
DEFAULT = ENGINES[0].name
USERS_TARGET = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
FORMS = ", ".join(
    [f"{e.name}, {e.name}==VERSION" if e.project else e.name for e in ENGINES]
    + ["the path of a wheel or checkout, or package.module:name"]
)


def engine_by_name(name: str) -> Registration | None:
    """For a TARGET that is an engine's name, with a version or without."""
    word = re.split(r"\s*[=<>~!]", name, maxsplit=1)[0].lower()
    return next((e for e in ENGINES if e.name == (word if e.project else name)), None)


def engine_of(name: str) -> Registration | None:
    """For a TARGET that is a path, too."""
    from kvcheck.targets.loading.source import project_at

    path = Path(name).expanduser()
    if (named := engine_by_name(name)) or not (name and path.exists()):
        return named
    project = project_at(path, [engine.project for engine in ENGINES if engine.project])
    return next(engine for engine in ENGINES if engine.project is project)


@cache
def load_target(name: str, device: str) -> "Target":
    """Once a process, so that a forked worker finds the target already loaded."""
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise CheckError("--device cuda needs a GPU, and torch finds none")
    engine = engine_of(name := name.strip())
    if engine is None and not USERS_TARGET.fullmatch(name):
        raise CheckError(f"unknown target {name!r}: expected {FORMS}, with dots and no .py")
    load = pkgutil.resolve_name(engine.target if engine else f"{__name__}.user.target:load")
    with _refusing_exits(name):
        target: Target = load(name, device)
    return target


@contextmanager
def _refusing_exits(name: str) -> Iterator[None]:
    """Otherwise a module that exits as it is imported would choose kvcheck's exit status."""
    our_process, real_exit = os.getpid(), os._exit

    def exit_catchably(status: int) -> None:
        if os.getpid() != our_process:
            real_exit(status)
        raise SystemExit(status)

    os._exit = exit_catchably  # type: ignore[assignment]
    try:
        yield
    except SystemExit as stop:
        raise CheckError(f"cannot load {name}: it exits, with {stop.code!r}") from stop
    finally:
        os._exit = real_exit
