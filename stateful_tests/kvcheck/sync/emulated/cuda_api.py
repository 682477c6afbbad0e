"""Stand-ins for `torch.cuda`."""

import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from kvcheck.sync.emulated import streams
from kvcheck.sync.emulated.memory import CUDA, is_device_storage
from kvcheck.sync.observer import record_if_watched


def _returning(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


def _waiting(operation: str) -> Callable[..., None]:
    def synchronize(device: object = None) -> None:
        record_if_watched(operation)
        streams.complete_all()

    return synchronize


_get_device_module = torch.get_device_module
_location_tag: Callable[[Any], str] = torch.serialization.location_tag


def _tag_for_saving(storage: object) -> str:
    """Pickling a tensor runs no torch function, but it does ask where each storage is."""
    if is_device_storage(storage):
        record_if_watched("pickle")
    return _location_tag(storage)


class _Patches:
    """Replaces attributes of modules for as long as any thread needs them replaced."""

    def __init__(self, replacements: Mapping[object, Mapping[str, object]]) -> None:
        self._replacements = [
            (vars(module), name, replacement)
            for module, attributes in replacements.items()
            for name, replacement in attributes.items()
        ]
        self._originals: list[tuple[dict[str, object], str, object]] = []
        self._user_count = 0
        self._lock = threading.Lock()

    def apply(self) -> None:
        with self._lock:
            self._user_count += 1
            if self._user_count == 1:
                for namespace, name, replacement in self._replacements:
                    self._originals.append((namespace, name, namespace[name]))
                    namespace[name] = replacement

    def revert(self) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                for namespace, name, original in self._originals:
                    namespace[name] = original
                self._originals.clear()


patches = _Patches(
    {
        torch.cuda: {
            "Event": streams.Event,
            "Stream": streams.Stream,
            "StreamContext": streams.stream,
            "current_device": _returning(0),
            "current_stream": streams.current_stream,
            "default_stream": _returning(streams.DEFAULT_STREAM),
            "device": _returning(nullcontext()),
            "device_count": _returning(1),
            "empty_cache": _returning(None),
            "is_available": _returning(True),
            "is_current_stream_capturing": _returning(False),
            "set_device": _returning(None),
            "set_stream": streams.set_stream,
            "stream": streams.stream,
            "synchronize": _waiting("cuda.synchronize"),
        },
        torch.accelerator: {"synchronize": _waiting("accelerator.synchronize")},
        torch.serialization: {"location_tag": _tag_for_saving},
        torch: {"get_device_module": lambda device=None: _get_device_module(device or CUDA)},
    }
)
