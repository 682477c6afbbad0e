"""What an engine's folder tells the rest of kvcheck. Reading this loads neither it nor torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kvcheck.model.configuration import Setup
from kvcheck.targets.loading.project import Project


class ScriptHead(NamedTuple):
    """How an exported script imports an engine, and constructs it as `pool`."""

    title: str
    imports: str
    helpers: Mapping[str, str]  # The source of each function or class, by its name.
    construction: str


@dataclass(frozen=True)
class Registration:
    name: str  # As a TARGET.
    target: str  # "module:callable", which takes the TARGET as typed and the device.
    project: Project | None = None  # For an engine that has releases and checkouts.
    script_head: Callable[[Setup], ScriptHead] | None = None  # For `kvcheck export`.
    own_option: str | None = None  # A trace that has this option was found in this engine.
    # "module:callable", which takes a setup and gives the engine's part of an exported test.
    test_part: str | None = None


def script_constants(setup: Setup) -> str:
    device = '"cuda" if torch.cuda.is_available() else "cpu"'
    return f"PAGE = {setup.geometry.page_size}\nDEVICE = {device}"
