"""Holds an adapter to the protocol. What it gets wrong is its own fault, and never a finding."""

import difflib
import inspect
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from kvcheck.errors import CheckError, one_line
from kvcheck.lockstep.source_lines import raising_line
from kvoracle import Violation

_PAIRS = (("free_group_begin", "free_group_end"), ("reserve", "commit"), ("pause", "resume"))


class AdapterFault(CheckError):
    def __init__(self, adapter: object, complaint: str) -> None:
        kind = adapter if isinstance(adapter, type) else type(adapter)
        super().__init__(f"a fault of the adapter: {kind.__name__}{complaint}")


def offered_methods(adapter: object, protocol: type) -> frozenset[str]:
    """The protocol methods that the adapter implements. A wrong signature raises."""
    kind: type = type(adapter)
    return _offered_by(kind, protocol)


@cache
def _offered_by(adapter: type, protocol: type) -> frozenset[str]:
    offered = set()
    others = [name for name in vars(adapter) if name[0] != "_" and not hasattr(protocol, name)]
    for name, declared in vars(protocol).items():
        if name.startswith("_") or not callable(declared):
            continue
        if (method := getattr(adapter, name, declared)) is declared:
            if getattr(declared, "__isabstractmethod__", False):
                raise AdapterFault(adapter, f" lacks the method {name}")
            # A misspelt method would otherwise go unchecked, and the run would pass.
            for slip in difflib.get_close_matches(name, others, n=1, cutoff=0.9):
                raise AdapterFault(adapter, f".{slip} is not of the protocol: did you mean {name}?")
            continue
        arguments = list(inspect.signature(declared).parameters)
        is_static = isinstance(inspect.getattr_static(adapter, name), staticmethod | classmethod)
        try:
            inspect.signature(method).bind(*arguments[is_static:])
        except TypeError:
            raise AdapterFault(adapter, f".{name} must take ({', '.join(arguments)})") from None
        offered.add(name)
    for pair in (pair for pair in _PAIRS if all(hasattr(protocol, name) for name in pair)):
        if len(lacking := set(pair) - offered) == 1:
            raise AdapterFault(adapter, f" lacks {lacking.pop()}: {' and '.join(pair)} go together")
    return frozenset(offered)


@contextmanager
def reading(adapter: object, method: str) -> Iterator[None]:
    """Blames the adapter for any error while its state or a command's result is read."""
    try:
        yield
    except (CheckError, Violation, MemoryError):
        raise
    except Malformed as error:
        raise AdapterFault(adapter, f".{method}() gave {error}") from error
    except Exception as error:
        complaint = f".{method}() raised {one_line(error)} (at {raising_line(error)})"
        raise AdapterFault(adapter, complaint) from error


class Malformed(Exception):
    """The message completes "the method gave ..."."""


def number(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise Malformed(f"{_shown(value)} for {what}, not a whole number") from None


def numbers(values: Any, what: str) -> list[int]:
    items = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, str) or not hasattr(items, "__iter__"):
        raise Malformed(f"{_shown(values)} for {what}, not a list of whole numbers")
    return [number(item, f"one of {what}") for item in items]


def typed(value: Any, kind: Any, what: str = "") -> Any:
    if not isinstance(value, kind):
        raise Malformed(f"{_shown(value)}{what and f' for {what}'}, not a {kind.__name__}")
    return value


def _shown(value: object) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."
