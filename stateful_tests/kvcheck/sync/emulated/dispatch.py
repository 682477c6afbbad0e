"""Applies the sync rules to each ATen operator, and keeps its results on the emulated device."""

from typing import Any

from packaging.version import Version
from torch import Tensor

from kvcheck.sync.emulated import streams
from kvcheck.sync.emulated.memory import DEVICE, is_pinned, on_device, put
from kvcheck.sync.observer import Args, DispatchHook, Function, Kwargs, Observer, torch_c
from kvcheck.sync.operators import Operator, describe, run_parts, tensors_in
from kvcheck.sync.rules import Call

_mode_count = torch_c._len_torch_dispatch_stack
_without_modes = torch_c._DisableTorchDispatch
_pop_mode = torch_c._pop_torch_dispatch_stack
_push_mode = torch_c._push_on_torch_dispatch_stack


class EmulatedDispatch(DispatchHook):
    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._record = observer.record
        self.count_launch = observer.count_launch
        self._is_muted = False
        self._temporaries_on_device = False

    def record(
        self, operation: str, *, unknown: bool = False, until: Version | None = None
    ) -> None:
        """A wait for the current stream."""
        self._record(operation, unknown=unknown, until=until)
        streams.complete(streams.current_stream().unfinished())

    def run_plain(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """A faster `run_unseen` that would break tensor subclasses."""
        if _mode_count() > 1:
            return self.run_unseen(func, args, kwargs)
        with _without_modes():
            return func(*args, **kwargs) if kwargs else func(*args)

    def run_unseen(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Make a call that the caller has judged already."""
        if _mode_count() == 1:
            mode = _pop_mode(None)
            try:
                return func(*args, **kwargs)
            finally:
                _push_mode(mode)
        # Someone else's mode is active too, and has to see the call.
        was_muted, self._is_muted = self._is_muted, True
        try:
            return func(*args, **kwargs)
        finally:
            self._is_muted = was_muted

    def run_on_device(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Make a call on device tensors, and judge each operator that it runs.

        What the call creates for itself, like the 0 in `where(mask, t, 0)`, is on the device too.
        """
        outer, self._temporaries_on_device = self._temporaries_on_device, True
        try:
            return func(*args, **kwargs)
        finally:
            self._temporaries_on_device = outer

    def __torch_dispatch__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch_c.DisableTorchFunction():
            if self._is_muted:
                return func(*args, **kwargs)
            operator = describe(func)
            if operator.is_composite:
                return run_parts(self, func, args, kwargs)
            tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
            device_count = sum(map(on_device, tensors))
            if device_count == 0 and (tensors or not self._temporaries_on_device):
                return func._op(*args, **kwargs)
            self._judge(operator, args, kwargs, is_mixture=device_count < len(tensors))
            result = func._op(*args, **kwargs)
            if operator.launches:
                self.count_launch()
            if operator.returns_new_tensors:
                for tensor in tensors_in((result,)):
                    put(tensor, DEVICE)
            return result

    def _judge(self, operator: Operator, args: Args, kwargs: Kwargs, *, is_mixture: bool) -> None:
        if not operator.is_known:
            self.record(operator.name, unknown=True)
            return
        if operator.rule is None and not is_mixture:
            return
        call = Call(operator.bind(args, kwargs), on_device, is_pinned)
        if is_mixture and not _accepts_mixture(operator, call):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu, in {operator.name}"
            )
        if operator.rule is not None and operator.rule.waits(call):
            self.record(operator.rule.operation)


def _accepts_mixture(operator: Operator, call: Call) -> bool:
    if operator.rule is not None and operator.rule.accepts_mixture is not None:
        return operator.rule.accepts_mixture(call)
    if not operator.launches:
        return True
    return operator.is_elementwise and all(
        argument.dim() == 0 and name not in operator.written_names
        for name, argument in call.arguments.items()
        if isinstance(argument, Tensor) and not on_device(argument)
    )
