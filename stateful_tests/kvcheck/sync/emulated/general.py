"""The way through for any torch call that has no handler of its own."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from kvcheck.sync.emulated.dispatch import EmulatedDispatch
from kvcheck.sync.emulated.memory import CPU, DEVICE, HOST, means_cuda, on_device, put
from kvcheck.sync.observer import Args, Function, Kwargs
from kvcheck.sync.operators import tensors_in

Handler: TypeAlias = Callable[[EmulatedDispatch, Function, Args, Kwargs], Any]


def handling(handler: Handler, names: str) -> dict[object, Handler]:
    """Table entries for the `torch` functions and the `Tensor` methods with these names."""
    return {
        getattr(owner, name): handler
        for name in names.split()
        for owner in (torch, Tensor)
        if callable(getattr(owner, name, None))
    }


def holds_device_tensor(args: Args, kwargs: Kwargs) -> bool:
    return any(map(on_device, tensors_in((*args, *kwargs.values()) if kwargs else args)))


def run_general(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and kwargs.get("device") is not None:
        return _run_with_device_argument(hook, func, args, kwargs)
    if holds_device_tensor(args, kwargs):
        return hook.run_on_device(func, args, kwargs)
    return hook.run_unseen(func, args, kwargs)


def _run_with_device_argument(
    hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs
) -> Any:
    to_device = means_cuda(kwargs["device"])
    if not to_device and not holds_device_tensor(args, kwargs):
        return hook.run_unseen(func, args, kwargs)
    # It is no factory that we know, and may move data.
    hook.record(func.__name__, unknown=True)
    hook.count_launch()
    result = hook.run_unseen(func, args, {**kwargs, "device": CPU} if to_device else kwargs)
    if isinstance(result, Tensor):
        return put(hook.run_unseen(Tensor.clone, (result,), {}), DEVICE if to_device else HOST)
    return result
