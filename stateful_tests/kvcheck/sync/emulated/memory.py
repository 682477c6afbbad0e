"""Where an emulated tensor lives. The mark is on its storage, so that views inherit it."""

from typing import Any, Final, Literal, TypeAlias

import torch
from torch import Tensor

Place: TypeAlias = Literal["host", "pinned", "device"]
HOST: Final = "host"
PINNED: Final = "pinned"
DEVICE: Final = "device"

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)

storage_of: Any = torch._C.TensorBase.untyped_storage
_COMMON_DEVICES: dict[object, bool] = {
    "cpu": False,
    CPU: False,
    "cuda": True,
    "cuda:0": True,
    torch.device("cuda"): True,
    CUDA: True,
}


def place_of(tensor: Tensor) -> Place:
    try:
        return getattr(storage_of(tensor), "_kvcheck_place", HOST)
    except NotImplementedError:  # Sparse tensors have no storage.
        return HOST


def on_device(tensor: Tensor) -> bool:
    # Not built on place_of, because it runs several times for each operation.
    try:
        return getattr(storage_of(tensor), "_kvcheck_place", HOST) is DEVICE
    except NotImplementedError:
        return False


def is_device_storage(storage: object) -> bool:
    return getattr(storage, "_kvcheck_place", HOST) is DEVICE


def is_pinned(tensor: Tensor) -> bool:
    return place_of(tensor) is PINNED


def put(tensor: Tensor, place: Place) -> Tensor:
    try:  # noqa: SIM105 (suppress would double the cost)
        storage_of(tensor)._kvcheck_place = place
    except NotImplementedError:
        pass
    return tensor


def means_cuda(device: Any) -> bool:
    """Whether a `device` argument names the emulated GPU, of which there is one."""
    if (known := _COMMON_DEVICES.get(device)) is not None:
        return known
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if parsed.type == "cuda" and parsed.index not in (None, 0):
        raise RuntimeError(f"invalid device ordinal: only cuda:0 is emulated, not {parsed}")
    return parsed.type == "cuda"
