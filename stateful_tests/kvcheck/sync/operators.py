"""Sorts each ATen overload, once, into what the watch needs to know about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvcheck.sync import sync_free
from kvcheck.sync.observer import Args, DispatchHook, Kwargs, torch_c
from kvcheck.sync.rules import RULES, Rule

_COMPOSITE = torch_c.DispatchKey.CompositeImplicitAutograd
_NEVER_TENSORS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})
_SEQUENCES = (list, tuple)
_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd")


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    rule: Rule | None
    is_known: bool
    is_composite: bool
    is_elementwise: bool
    launches: bool
    returns_new_tensors: bool
    argument_names: tuple[str, ...]
    written_names: tuple[str, ...]

    def bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        return dict(zip(self.argument_names, args, strict=False), **kwargs)


@cache
def describe(overload: Any) -> Operator:
    schema = overload._schema
    namespace, name = schema.name.split("::")
    # Another library's operator keeps its namespace, so that it matches none of our tables.
    name = _without_inplace_suffix(name) if namespace == "aten" else f"{namespace}.{name}"
    is_elementwise = namespace == "aten" and (name in sync_free.ELEMENTWISE or _is_pointwise(name))
    is_view = namespace == "aten" and (overload.is_view or torch.Tag.inplace_view in overload.tags)
    is_idle = is_view or name in sync_free.METADATA
    is_free = is_idle or is_elementwise or name in sync_free.KERNELS
    return Operator(
        name=name,
        rule=RULES.get(name),
        is_known=is_free or name in RULES or schema.name == "aten::normal_",
        is_composite=_is_composite(overload),
        is_elementwise=is_elementwise,
        launches=not is_idle,
        returns_new_tensors=all(result.alias_info is None for result in schema.returns),
        argument_names=tuple(argument.name for argument in schema.arguments),
        written_names=tuple(
            argument.name
            for argument in schema.arguments
            if argument.alias_info is not None and argument.alias_info.is_write
        ),
    )


def run_parts(hook: DispatchHook, overload: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a composite so that `hook` sees its parts. Under inference mode it arrives whole."""
    torch_c._push_on_torch_dispatch_stack(hook)
    try:
        return overload._op_dk(_COMPOSITE, *args, **kwargs)
    finally:
        torch_c._pop_torch_dispatch_stack(None)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, at any depth of lists, tuples and slices."""
    tensors = []
    for value in values:
        kind = type(value)
        if kind in _NEVER_TENSORS:  # isinstance(value, Tensor) is slow when the answer is no.
            continue
        if kind is Tensor:
            tensors.append(value)
        elif isinstance(value, _SEQUENCES):
            # Long lists of token ids are common, and this rules them out at the speed of C.
            if len(value) < 8 or not _NEVER_TENSORS.issuperset(map(type, value)):
                tensors += tensors_in(value)
        elif kind is slice:
            tensors += tensors_in((value.start, value.stop, value.step))
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors


def _without_inplace_suffix(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


def _is_pointwise(name: str) -> bool:
    # In-place and out= overloads often lack the tag that their functional sibling has.
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
    )


def _is_composite(overload: Any) -> bool:
    name = overload.name()
    if not torch_c._dispatch_has_kernel(name):
        return False
    has_kernel = torch_c._dispatch_has_kernel_for_dispatch_key
    return has_kernel(name, _COMPOSITE) and not any(has_kernel(name, key) for key in _OWN_KERNELS)
