"""What differs between the base and the target: the package's Python, and native code."""

import filecmp
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kvcheck.errors import CheckError
from kvcheck.search.base.location import Base
from kvcheck.search.change.statements import Statement, changed_lines, changed_statements
from kvcheck.targets.loading.project import Project

_NATIVE = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hip", ".hpp", ".rs"}
_GENERATED = "_version.py"


@dataclass(frozen=True)
class Change:
    project: Project = field(compare=False)
    package: Path
    python: Mapping[Path, list[Statement]]  # A file whose code has only been deleted has none.
    native: Mapping[Path, list[int]]

    def module_of(self, path: Path) -> str:
        parts = path.relative_to(self.package.parent).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")


def find_change(base: Base) -> Change:
    package, python, native = base.target_package, {}, {}
    try:
        for path, old in _older_versions(base):
            new = path.read_bytes() if path.is_file() else b""
            if old == new:
                continue
            if path.suffix in _NATIVE:
                native[path] = changed_lines(old, new)
            elif path.suffix == ".so":
                native[path] = [1]
            elif (statements := _statements(path, old, new)) or not new.strip():
                python[path] = statements
    except OSError as error:
        raise CheckError(f"cannot read {error.filename}: {error.strerror}") from error
    return Change(base.project, package, python, native)


def _statements(path: Path, old: bytes, new: bytes) -> list[Statement]:
    try:
        return changed_statements(old, new, str(path))
    except (SyntaxError, ValueError) as error:
        raise CheckError(f"{path} does not compile: {type(error).__name__}: {error}") from error


def _older_versions(base: Base) -> Iterator[tuple[Path, bytes]]:
    """Each of the target's files that counts and may differ, with the base's content."""
    package = base.target_package

    def counts(path: Path) -> bool:
        is_python = path.suffix == ".py" and path.is_relative_to(package)
        return (is_python and path.name != _GENERATED) or path.suffix in (*_NATIVE, ".so")

    if revision := base.revision:
        yield from ((p, revision.content(p)) for p in revision.touched_files() if counts(p))
        return
    for name in sorted({*_files_in(package), *_files_in(base.package)}):
        ours, theirs = package / name, base.package / name
        if not counts(ours) or (ours.suffix != ".py" and not theirs.is_file()):
            continue  # A checkout has no built code, and a wheel in the cache may have no sources.
        if not (ours.is_file() and theirs.is_file() and filecmp.cmp(ours, theirs)):
            yield ours, theirs.read_bytes() if theirs.is_file() else b""


def _files_in(package: Path) -> Iterator[Path]:
    for folder, _, names in os.walk(package, followlinks=True):
        yield from (Path(folder, name).relative_to(package) for name in names)
