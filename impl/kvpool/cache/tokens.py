"""Token sequences as packed arrays, so that copying and comparing them runs in C."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

from torch import Tensor

Tokens: TypeAlias = "array[int]"


def as_tokens(name: str, values: Iterable[int]) -> Tokens:
    """Return a copy of `values`. Tensors are refused, because reading one may sync."""
    if isinstance(values, Tensor | str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of ints, not {type(values).__name__}")
    try:
        # Through a list, or bytes would be taken for the array's own memory.
        return array("q", list(values))
    except (TypeError, OverflowError):
        raise TypeError(f"{name} must hold only ints that fit in 64 bits") from None


def common_length(key: Tokens, tokens: Tokens, start: int, end: int, page_size: int) -> int:
    """Return the length of the whole pages with which both `key` and tokens[start:end] begin."""
    equal, limit = 0, min(len(key), end - start) // page_size * page_size
    probe = limit
    while equal < limit:
        if key[equal:probe] == tokens[start + equal : start + probe]:
            equal = probe
        else:
            limit = probe - page_size
        probe = limit - (limit - equal) // (2 * page_size) * page_size
    return equal
