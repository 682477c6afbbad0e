"""Calls that make a tensor somewhere: factories, and constructors from host data."""

from typing import Any

import torch
import torch.utils._device as default_device
from torch import Tensor

from kvcheck.sync.emulated.dispatch import EmulatedDispatch
from kvcheck.sync.emulated.general import Handler, handling, holds_device_tensor, run_general
from kvcheck.sync.emulated.memory import (
    CPU,
    DEVICE,
    HOST,
    PINNED,
    Place,
    means_cuda,
    on_device,
    put,
)
from kvcheck.sync.emulated.transfers import account_for_copy
from kvcheck.sync.observer import Args, Function, Kwargs

_NOT_NUMBERS = frozenset({"device", "dtype", "input", "out"})


def _destination(kwargs: Kwargs, template: Tensor | None) -> tuple[Place, dict[str, Any]]:
    """Where the new tensor goes, and the keyword arguments that make its CPU stand-in."""
    cpu_kwargs = dict(kwargs)
    device = kwargs.get("device")
    if device is None and template is None:
        device = default_device.CURRENT_DEVICE
    if device is not None:
        to_device = means_cuda(device)
    else:
        to_device = template is not None and on_device(template)
    if to_device:
        cpu_kwargs["device"] = CPU
    if not cpu_kwargs.pop("pin_memory", False):
        return DEVICE if to_device else HOST, cpu_kwargs
    if to_device:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return PINNED, cpu_kwargs


def _factory(*, has_template: bool, launches: bool) -> Handler:
    def create(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
        template, numbers = None, args
        if has_template:
            template, numbers = args[0] if args else kwargs["input"], args[1:]
        out = kwargs.get("out")
        place, cpu_kwargs = _destination(kwargs, template if out is None else out)
        if not _NOT_NUMBERS.issuperset(kwargs):
            numbers = (*numbers, *(kwargs[name] for name in kwargs.keys() - _NOT_NUMBERS))
        if holds_device_tensor(numbers, {}):
            hook.record("item")
        result = hook.run_unseen(func, args, cpu_kwargs)
        if place is DEVICE and launches:
            hook.count_launch()
        return result if place is HOST or out is not None else put(result, place)

    return create


def _from_data(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    owner = args[0] if func is Tensor.new_tensor else None
    positional = args if owner is None else args[1:]
    data = positional[0] if positional else kwargs.get("data", kwargs.get("obj"))
    source = data if isinstance(data, Tensor) else None
    place, cpu_kwargs = _destination(kwargs, source if owner is None else owner)
    from_device = source is not None and on_device(source)
    if source is None and holds_device_tensor((data,), {}):
        hook.record("item")
    result = hook.run_unseen(func, args, cpu_kwargs)
    if from_device != (place is DEVICE):
        # as_tensor and asarray may share the memory of their input, which stays where it is.
        if not isinstance(data, list | tuple):
            result = hook.run_unseen(_copy, (result,), {})
        account_for_copy(hook, func.__name__, result, waits=True)
    elif from_device and not on_device(result):
        hook.count_launch()
    return result if place is HOST else put(result, place)


def _copy(tensor: Tensor) -> Tensor:
    if tensor.is_leaf:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return tensor.clone()


def _legacy_new(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not on_device(args[0]):
        return run_general(hook, func, args, kwargs)
    result = hook.run_unseen(func, args, kwargs)
    if len(args) == 2 and not isinstance(args[1], int | torch.Size | Tensor):
        account_for_copy(hook, "new", result, waits=True)
        result = hook.run_unseen(_copy, (result,), {})
    return put(result, DEVICE)


HANDLERS: dict[object, Handler] = {
    **handling(_factory(has_template=False, launches=False), "empty empty_permuted empty_strided"),
    **handling(
        _factory(has_template=False, launches=True),
        """
        arange eye full linspace logspace ones rand randint randn randperm scalar_tensor
        tril_indices triu_indices zeros
        """,
    ),
    **handling(
        _factory(has_template=True, launches=False), "empty_like new_empty new_empty_strided"
    ),
    **handling(
        _factory(has_template=True, launches=True),
        """
        full_like ones_like rand_like randint_like randn_like zeros_like
        new_full new_ones new_zeros
        """,
    ),
    **handling(_from_data, "as_tensor asarray new_tensor tensor"),
    Tensor.new: _legacy_new,
}
