"""`[tool.kvcheck]` in pyproject.toml: defaults for the command line and for the pytest plugin."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_type_hints

from kvcheck.errors import CheckError
from kvcheck.model.files import project_folder, read_text
from kvcheck.model.tables import parse_toml, read_table
from kvcheck.settings.declaration import Settings, TargetOptions
from kvcheck.targets import USERS_TARGET, engine_by_name

BASELINE_NAME = "kvcheck-baseline.toml"
TYPES = get_type_hints(Settings, include_extras=True)
SIZES = {"pages", "swa_pages", "window", "depth"}  # Only `soak` and `explore` take these.
_PLURALS = {"page_sizes": "page_size", "features": "feature", "options": "option"}
_KEYS = {name: kind for name, kind in TYPES.items() if name not in {*SIZES, "update_baseline"}}
_KEYS |= {plural: TYPES[name] for plural, name in _PLURALS.items()}


@dataclass(frozen=True)
class Defaults:
    folder: Path = Path()  # The project's, from here.
    values: Mapping[str, Any] = field(default_factory=dict)  # By field of `Settings`.

    def fill(self, given: Settings, finds_baseline: bool = True) -> Settings:
        """What was given wins."""
        values = dict(self.values)
        if given.seconds or given.steps:
            values |= {"seconds": None, "steps": None}
        if given.target is not None and values.get("target") not in (None, given.target):
            values |= {"option": {}, "base": None}  # These belong to one target.
        options = TargetOptions({**values.pop("option", {}), **(given.option or {})})
        beside = self.folder / BASELINE_NAME
        if finds_baseline and (beside.exists() or given.update_baseline):
            values.setdefault("baseline", beside)
        unset = {name: value for name, value in values.items() if getattr(given, name) is None}
        return replace(given, **unset, option=options)

    def without(self, *names: str) -> "Defaults":
        return replace(self, values={k: v for k, v in self.values.items() if k not in names})


def find_defaults() -> Defaults:
    """From the nearest pyproject.toml, in this folder or above."""
    folder = Path(os.path.relpath(project_folder()))
    path = folder / "pyproject.toml"
    document = parse_toml(read_text(path, "a pyproject.toml"), path) if path.is_file() else {}
    tables = dict(_tables(document))
    if ("tool", "kvcheck") in tables:
        table, where = tables["tool", "kvcheck"], f"{path}: [tool.kvcheck]: "
        return Defaults(folder, read_values(table, folder, where))
    for names, table in tables.items():
        *above, name = ".".join(names).lower().split(".")
        is_slip = _is_close(name, "kvcheck") and all(_is_close(word, "tool") for word in above)
        if is_slip and isinstance(table, Mapping):  # Ignoring it would check builtin, and pass.
            raise CheckError(f"{path}: the table {'.'.join(names)} must be spelled [tool.kvcheck]")
    return Defaults(folder)


def read_values(table: Any, folder: Path, where: str) -> dict[str, Any]:
    """Paths are taken from `folder`."""
    if not isinstance(table, Mapping):
        raise CheckError(f"{where}it must be a table")
    values = {}
    for name, value in read_table(table, _KEYS, where).items():
        if isinstance(value, Path):
            value = folder / value.expanduser()
        elif name in ("target", "base") and value and folder != Path() and _is_path(value):
            path = folder / Path(value).expanduser()
            value = str(path) if name == "target" or path.exists() else value  # Or a git revision.
        values[_PLURALS.get(name, name)] = value
    if values.get("seconds") and values.get("steps"):
        raise CheckError(f"{where}give seconds or steps, not both")
    return values


def _tables(document: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The values of the first two levels, each with its keys."""
    for name, value in document.items():
        yield (name,), value
        for inner in value if isinstance(value, Mapping) else ():
            yield (name, inner), value[inner]


def _is_close(word: str, meant: str) -> bool:
    return bool(difflib.get_close_matches(word, [meant], cutoff=0.85))


def _is_path(target: str) -> bool:
    return not (engine_by_name(target) or USERS_TARGET.fullmatch(target))
