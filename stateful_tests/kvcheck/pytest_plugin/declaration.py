"""`kvcheck.suite`: what a user's test module declares."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Suite(NamedTuple):
    settings: Mapping[str, Any]


def suite(target: str | None = None, **settings: Any) -> Suite:
    """Assigned to a name in a test module, a test for each layer, variant and page size.

    It takes the keys of `[tool.kvcheck]`, and those that it is not given come from there.
    """
    return Suite(settings if target is None else {"target": target, **settings})
