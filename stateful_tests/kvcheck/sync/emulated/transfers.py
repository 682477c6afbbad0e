"""Calls that move a tensor's values between the host and the emulated device."""

from typing import Any

import torch
from torch import Tensor

from kvcheck.sync.emulated import pinned
from kvcheck.sync.emulated.dispatch import EmulatedDispatch
from kvcheck.sync.emulated.general import Handler, run_general
from kvcheck.sync.emulated.memory import (
    CPU,
    DEVICE,
    HOST,
    PINNED,
    is_pinned,
    means_cuda,
    on_device,
    put,
)
from kvcheck.sync.observer import Args, Function, Kwargs
from kvcheck.sync.rules import is_small_upload


def account_for_copy(hook: EmulatedDispatch, operation: str, data: Tensor, *, waits: bool) -> None:
    """Account for one copy between host and device. CUDA skips an empty one."""
    if data.numel():
        hook.count_launch()
        if waits:
            hook.record(operation)


def _move(
    hook: EmulatedDispatch,
    operation: str,
    tensor: Tensor,
    device: Any = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    from_device = on_device(tensor)
    to_device = from_device if device is None else means_cuda(device)
    crosses = from_device != to_device
    options: dict[str, Any] = {"dtype": dtype, "copy": copy or crosses}
    if device is not None:
        options["device"] = CPU if to_device else device
    if memory_format is not None:
        options["memory_format"] = memory_format
    result: Tensor = hook.run_unseen(Tensor.to, (tensor,), options)
    if not crosses:
        if to_device and result is not tensor:
            hook.count_launch()
            put(result, DEVICE)
        return result
    # torch pins the result of a non-blocking download.
    is_asynchronous = non_blocking and (
        from_device or is_pinned(tensor) or is_small_upload(tensor, result)
    )
    account_for_copy(hook, operation, result, waits=not is_asynchronous)
    if is_asynchronous and from_device:
        pinned.download_to_new(hook, result, tensor)
    elif is_asynchronous and is_pinned(tensor):
        pinned.upload(hook, tensor)
    return put(result, DEVICE if to_device else PINNED if is_asynchronous else HOST)


def _device_and_dtype(other: Tensor) -> tuple[Any, torch.dtype]:
    return "cuda" if on_device(other) else other.device, other.dtype


def _to(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    tensor, *rest = args
    options = dict(kwargs)
    if "tensor" in options:
        rest = [options.pop("tensor")]
    if rest and isinstance(rest[0], Tensor):
        rest[:1] = _device_and_dtype(rest[0])
    elif rest and isinstance(rest[0], torch.dtype):
        rest.insert(0, None)
    return _move(hook, "to", tensor, *rest, **options)


def _cpu(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    return _move(hook, "cpu", args[0], CPU, **kwargs)


def _cuda(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    options = dict(zip(("device", "non_blocking"), args[1:], strict=False), **kwargs)
    if options.get("device") is None:
        options["device"] = "cuda"
    elif not means_cuda(options["device"]):
        raise RuntimeError("Invalid device, must be cuda device")
    return _move(hook, "cuda", args[0], **options)


def _type_as(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    other = args[1] if len(args) > 1 else kwargs["other"]
    return _move(hook, "type_as", args[0], *_device_and_dtype(other))


def _type(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The legacy type names, such as "torch.cuda.LongTensor", include the device."""
    tensor = args[0]
    wanted = args[1] if len(args) > 1 else kwargs.get("dtype")
    if wanted is None:
        name = func(tensor)
        return name.replace("torch.", "torch.cuda.") if on_device(tensor) else name
    if isinstance(wanted, torch.dtype):
        return run_general(hook, func, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    dtype = getattr(torch, name.rpartition(".")[2]).dtype
    return _move(hook, "type", tensor, "cuda" if ".cuda." in name else CPU, dtype)


def _pin_memory(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if on_device(tensor):
        raise RuntimeError("cannot pin a cuda tensor: only dense CPU tensors can be pinned")
    if is_pinned(tensor):
        return tensor
    return put(hook.run_unseen(Tensor.clone, (tensor,), {}), PINNED)


def _reading(operation: str) -> Handler:
    def read(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if on_device(args[0]):
            account_for_copy(hook, operation, args[0], waits=True)
        return hook.run_unseen(func, args, kwargs)

    return read


_print = _reading("print")


def _repr(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    text = _print(hook, func, args, kwargs)
    return f"{text[:-1]}, device='cuda:0')" if on_device(args[0]) else text


def _format(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, specification = args
    if tensor.dim() == 0 or specification:
        return run_general(hook, func, args, kwargs)
    return _repr(hook, Tensor.__repr__, (tensor,), {})


def _numpy(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if on_device(tensor):
        if not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy: call cpu() first")
        tensor = _move(hook, "numpy", tensor, CPU)
    return hook.run_unseen(func, (tensor, *args[1:]), kwargs)


def _deepcopy(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> Any:
    result = hook.run_unseen(func, args, kwargs)
    if on_device(args[0]):
        hook.count_launch()
        put(result, DEVICE)
    return result


def _record_stream(hook: EmulatedDispatch, func: Function, args: Args, kwargs: Kwargs) -> None:
    if not on_device(args[0]):
        raise NotImplementedError("record_stream needs a tensor on the device")


HANDLERS: dict[object, Handler] = {
    Tensor.__array__: _numpy,
    Tensor.__deepcopy__: _deepcopy,
    Tensor.__format__: _format,
    Tensor.__repr__: _repr,
    Tensor.cpu: _cpu,
    Tensor.cuda: _cuda,
    Tensor.numpy: _numpy,
    Tensor.pin_memory: _pin_memory,
    Tensor.record_stream: _record_stream,
    Tensor.to: _to,
    Tensor.tolist: _reading("tolist"),
    Tensor.type: _type,
    Tensor.type_as: _type_as,
}
