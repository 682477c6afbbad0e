"""Finds an SGLang, once the packages that loading it needs are known to be there."""

import importlib.util

from kvcheck.errors import CheckError
from kvcheck.targets import source
from kvcheck.targets.source import UNKNOWN_VERSION, Source

__all__ = ["REQUIRED_PACKAGES", "UNKNOWN_VERSION", "Source", "locate"]

REQUIRED_PACKAGES = ("msgspec", "packaging")


def locate(spec: str) -> Source:
    """Find `sglang`, `sglang==VERSION`, or the path of a wheel, unpacked wheel or checkout."""
    for name in REQUIRED_PACKAGES:
        if importlib.util.find_spec(name) is None:
            raise CheckError(f"loading SGLang needs {name}: pip install {name}")
    return source.locate(source.SGLANG, spec)
