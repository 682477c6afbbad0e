"""What a layer and an engine each give to a regression test that `kvcheck export` writes."""

from importlib.resources import files
from typing import NamedTuple

from kvcheck.errors import CheckError
from kvoracle import Feature, Geometry
from kvoracle.tokens import Tokens


class TestPart(NamedTuple):
    harness: str  # The source of its classes.
    lines: list[str]  # Of the test function, in which the engine is `engine`.


def template(package: str, name: str) -> str:
    """Source that is written out, and never imported."""
    return (files(package) / f"{name}.template").read_text("utf-8")


def spelled(tokens: tuple[Tokens, ...]) -> str:
    return " + ".join(f"[{token}] * {times}" for token, times in tokens) or "[]"


def arguments(**values: object) -> str:
    """Each value is a literal, so that text from a trace stays text."""
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def require(
    geometry: Geometry, features: set[Feature], shows: str, unseen: tuple[str, ...]
) -> None:
    if shows.startswith(unseen):
        raise CheckError(f"an exported test cannot observe {shows}: use kvcheck replay")
    for feature in sorted(geometry.features - features):
        raise CheckError(f"a trace with the {feature} feature does not export: use kvcheck replay")
