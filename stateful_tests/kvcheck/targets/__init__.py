"""The engines that can be checked, and how the command line names them."""

import re
from functools import cache
from pathlib import Path

from kvcheck.errors import CheckError
from kvcheck.targets.base import Target

_FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_SGLANG = re.compile(r"sglang\s*([=<>~!].*)?", re.IGNORECASE)


@cache
def load_target(name: str, device: str) -> Target:
    """Once a process, so that a forked worker finds the target already loaded."""
    import torch

    name = name.strip()
    if device == "cuda" and not torch.cuda.is_available():
        raise CheckError("--device cuda needs a GPU, and torch finds none")
    if name == "builtin":
        from kvcheck.targets.builtin import Builtin

        return Builtin(name, device)
    if _SGLANG.fullmatch(name) or (name and Path(name).expanduser().exists()):
        from kvcheck.targets.sglang.target import SGLang

        return SGLang(name, device)
    if _FACTORY.fullmatch(name):
        from kvcheck.targets.factory import load_users_target

        return load_users_target(name, device)
    raise CheckError(
        f"unknown target {name!r}: expected builtin, sglang, sglang==VERSION, "
        "package.module:factory, or the path of an SGLang wheel or folder"
    )
