"""Judges the commonest calls without the dispatch hook, which costs several times the call itself.

A shortcut applies only where the answer is plain: every operand is on the device and nothing else
is a tensor. Any other call takes the general way, so a shortcut never changes a verdict.
"""

from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcheck.sync.emulated import pinned
from kvcheck.sync.emulated.assignment import without_old_waits
from kvcheck.sync.emulated.dispatch import EmulatedDispatch
from kvcheck.sync.emulated.general import Handler, handling, run_general
from kvcheck.sync.emulated.memory import DEVICE, is_pinned, on_device, put
from kvcheck.sync.observer import Args, Function, Kwargs

_CONSTANTS = frozenset({int, float, bool, str, NoneType, torch.dtype, torch.memory_format})
_BOUNDS = frozenset({int, NoneType})
_INTEGER_DTYPES = (torch.int64, torch.int32)


def _kernel(*operands: int) -> Handler:
    """For a function that launches once, and takes tensors as such at these positions.

    Anywhere else a tensor stands for a number, and reading that number is a wait.
    """

    def run(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if not _is_plain(args, kwargs, operands):
            return run_general(hook, func, args, kwargs)
        result = hook.run_plain(func, args, kwargs)
        hook.count_launch()
        if type(result) is Tensor:
            put(result, DEVICE)
        elif isinstance(result, tuple):
            for part in result:
                put(part, DEVICE)
        return result

    return run


def _is_plain(args: Args, kwargs: Kwargs, operands: tuple[int, ...]) -> bool:
    has_tensor = False
    for position, argument in enumerate(args):
        kind = type(argument)
        if kind is Tensor and position in operands and on_device(argument):
            has_tensor = True
        elif kind not in _CONSTANTS:
            return False
    return has_tensor and (not kwargs or _CONSTANTS.issuperset(map(type, kwargs.values())))


def _view_or_copy(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not _is_plain(args, kwargs, (0,)):
        return run_general(hook, func, args, kwargs)
    result = hook.run_plain(func, args, kwargs)
    if not on_device(result):
        hook.count_launch()
        put(result, DEVICE)
    return result


_binary = _kernel(0, 1)
_ternary = _kernel(0, 1, 2)


def _where(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    # With one argument it is nonzero.
    return (_ternary if len(args) == 3 else run_general)(hook, func, args, kwargs)


def _copy(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    # A number as the source becomes a host tensor, whose upload waits.
    from_tensor = len(args) > 1 and type(args[1]) is Tensor
    if from_tensor and (kwargs.get("non_blocking") or any(args[2:3])):
        if is_pinned(args[0]) and on_device(args[1]):
            with pinned.download(hook, args[0], args[1]):
                return run_general(hook, func, args, kwargs)
        if on_device(args[0]) and is_pinned(args[1]):
            pinned.upload(hook, args[1])
    return (_binary if from_tensor else run_general)(hook, func, args, kwargs)


def _join(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    parts = args[0] if len(args) == 1 and not kwargs else ()
    if not parts or not all(type(part) is Tensor and on_device(part) for part in parts):
        return run_general(hook, func, args, kwargs)
    result = hook.run_plain(func, args, kwargs)
    hook.count_launch()
    return put(result, DEVICE)


def _selects_view(index: Any) -> bool:
    kind = type(index)
    if kind is slice:
        return (
            type(index.start) in _BOUNDS
            and type(index.stop) in _BOUNDS
            and type(index.step) in _BOUNDS
        )
    if kind is tuple:
        return all(type(part) is not tuple and _selects_view(part) for part in index)
    return kind in _BOUNDS or kind is EllipsisType


def _is_device_integers(index: Any) -> bool:
    return (
        type(index) is Tensor
        and index.dtype in _INTEGER_DTYPES
        and index.dim() > 0
        and on_device(index)
    )


def _get_item(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, index = args
    if type(tensor) is Tensor and _selects_view(index):
        return hook.run_plain(func, args, kwargs)
    if _is_device_integers(index) and on_device(tensor):
        result = hook.run_plain(func, args, kwargs)
        hook.count_launch()
        return put(result, DEVICE)
    return _index_generally(hook, func, args, "index")


def _set_item(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, index, value = args
    if type(value) is Tensor:
        is_plain = on_device(value) and (_selects_view(index) or _is_device_integers(index))
    else:
        is_plain = type(value) in _CONSTANTS and type(index) is slice and _selects_view(index)
    if not on_device(tensor):
        return run_general(hook, func, args, {})
    if not is_plain:
        rewritten = tensor, *without_old_waits(hook, tensor, index, value)
        return _index_generally(hook, func, rewritten, "index_put")
    hook.run_plain(func, args, kwargs)
    hook.count_launch()
    return None


def _index_generally(hook: EmulatedDispatch, func: Function, args: Args, operation: str) -> Any:
    tensor, index = args[:2]
    if not on_device(tensor):
        return run_general(hook, func, args, {})
    # CUDA uploads a list of booleans. Left alone it would pass here for a host mask, which is free.
    parts = index if isinstance(index, tuple) else (index,)
    if any(map(_is_boolean_sequence, parts)):
        hook.record(operation)
    return hook.run_on_device(func, args, {})


def _is_boolean_sequence(index: Any) -> bool:
    if isinstance(index, list | tuple):
        return bool(index) and (type(index[0]) is bool or _is_boolean_sequence(index[0]))
    return isinstance(index, np.ndarray) and index.dtype.kind == "b" and index.size > 0


HANDLERS: dict[object, Handler] = {
    **handling(
        _kernel(0),
        """
        abs neg __neg__ __invert__ bitwise_not logical_not clone zero_ fill_
        clamp clamp_ clamp_min clamp_min_ clamp_max clamp_max_
        all any sum amax amin argmax argmin cumsum sort argsort flip roll
        """,
    ),
    **handling(
        _binary,
        """
        add add_ sub sub_ mul mul_ div div_ floor_divide floor_divide_ remainder remainder_
        eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__
        __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__
        __floordiv__ __ifloordiv__ __mod__ __and__ __iand__ __or__ __ior__ __xor__
        bitwise_and bitwise_or logical_and logical_or minimum maximum min max
        masked_fill masked_fill_ searchsorted _assert_async
        """,
    ),
    **handling(_kernel(0, 2), "gather index_select index_fill index_fill_"),
    **handling(_kernel(0, 2, 3), "index_add_ index_copy_ scatter scatter_ scatter_add_"),
    **handling(_where, "where"),
    **handling(
        _view_or_copy,
        """
        view reshape flatten ravel contiguous squeeze unsqueeze expand narrow select t transpose
        detach long int bool float
        """,
    ),
    **handling(_join, "cat stack"),
    Tensor.copy_: _copy,
    Tensor.__getitem__: _get_item,
    Tensor.__setitem__: _set_item,
}
