"""Runs Triton kernels on CPU tensors. Import this only where Triton is installed.

TRITON_INTERPRET is no use here: it must be set before anything imports Triton, and then it holds
for every kernel in the process.
"""

from collections.abc import Callable
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
import triton.language as tl  # type: ignore[import-untyped, import-not-found, unused-ignore]
from triton.runtime import interpreter, jit  # type: ignore[import-untyped, import-not-found, unused-ignore]


def launch(function: Callable[..., None], grid: Any, *args: Any, **kwargs: Any) -> None:
    """Launch the Python function behind a `triton.jit` kernel."""
    # Parts of the language, such as tl.sum, are themselves kernels, made when Triton was imported.
    with patch.object(jit.JITFunction, "__call__", _call_from_kernel):
        _interpreted(function).run(*args, grid=grid, warmup=False, **kwargs)


@cache
def works() -> bool:
    """False for pairs such as Triton 3.6 and NumPy 2.4, which fail on a loop with a loaded bound.

    The trial kernel is ours, so that a broken kernel in SGLang cannot switch its own check off.
    """
    cells = torch.tensor([2, 1], device="cpu")
    try:
        launch(_count_to_sum, (1,), cells)
    except Exception:
        return False
    return int(cells[0]) == 3


def _count_to_sum(cells: Any) -> None:
    for step in range(tl.sum(tl.load(cells + tl.arange(0, 2)))):
        tl.store(cells, step + 1)


def _call_from_kernel(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    # Calling the interpreted function would patch the language for good, and break the compiler.
    patches = interpreter._patch_lang(kernel.fn)
    try:
        return _interpreted(kernel.fn).rewrite()(*args, **kwargs)
    finally:
        patches.restore()


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)
