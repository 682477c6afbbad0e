"""What an emulated tensor says about where it is, and what follows from that."""

from typing import Any

import torch
from torch import Tensor

from kvcheck.sync.emulated.dispatch import EmulatedDispatch
from kvcheck.sync.emulated.general import Handler, run_general
from kvcheck.sync.emulated.memory import CUDA, DEVICE, is_pinned, on_device, put
from kvcheck.sync.observer import Args, Function, Kwargs, torch_c


def _getter(name: str) -> object:
    return getattr(Tensor, name).__get__


SAME_ON_ANY_DEVICE = frozenset(
    {
        *map(_getter, ["dtype", "layout", "ndim", "requires_grad", "shape"]),
        Tensor.__hash__,
        Tensor.__len__,
        Tensor.data_ptr,
        Tensor.dim,
        Tensor.element_size,
        Tensor.is_contiguous,
        Tensor.is_floating_point,
        Tensor.numel,
        Tensor.size,
        Tensor.storage_offset,
        Tensor.stride,
        Tensor.untyped_storage,
        torch_c._nn._parse_to,
    }
)


def _answering(on_device_answer: object) -> Handler:
    def answer(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return on_device_answer if on_device(args[0]) else func(*args, **kwargs)

    return answer


def _is_pinned(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> bool:
    return is_pinned(args[0])


def _device(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    # A bare ordinal means the current accelerator, which torch cannot name without one.
    return func("cuda", *args) if args and type(args[0]) is int else func(*args, **kwargs)


def _one_hot(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The CPU reads the values to check their range. CUDA reads them only to count the classes."""
    class_count = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
    if not args or type(class_count) is not int or class_count == -1 or not on_device(args[0]):
        return run_general(hook, func, args, kwargs)
    result = hook.run_unseen(func, args, kwargs)
    hook.count_launch()
    return put(result, DEVICE)


def _tensor_split(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """It reads the split points straight from memory, where no hook sees it."""
    points = args[1] if len(args) > 1 else kwargs.get("tensor_indices_or_sections")
    if isinstance(points, Tensor) and on_device(points):
        raise RuntimeError("tensor_split expected its split points on the cpu, not on cuda:0")
    return run_general(hook, func, args, kwargs)


HANDLERS: dict[object, Handler] = {
    _getter("device"): _answering(CUDA),
    _getter("is_cpu"): _answering(False),
    _getter("is_cuda"): _answering(True),
    Tensor.get_device: _answering(0),
    Tensor.is_pinned: _is_pinned,
    Tensor.tensor_split: _tensor_split,
    torch.device: _device,
    torch.nn.functional.one_hot: _one_hot,
    torch.tensor_split: _tensor_split,
}
