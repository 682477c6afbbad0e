"""What differs between the base and the target: the package's Python, and native code."""

import filecmp
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kvcheck.errors import CheckError
from kvcheck.search.base.location import Base
from kvcheck.search.change.statements import (
    Statement,
    changed_lines,
    changed_statements,
    is_same_code,
)
from kvcheck.targets.loading.project import Project

_NATIVE = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hip", ".hpp", ".rs"}
_NEVER_READ = {".md", ".pyc", ".pyi", ".rst"}
_GENERATED = "_version.py"


@dataclass(frozen=True)
class Change:
    project: Project = field(compare=False)
    package: Path
    python: Mapping[Path, list[Statement]]  # It may be empty, as for a deleted file.
    native: Mapping[Path, list[int]]
    has_data: bool  # Another file of the package has changed, which its code may read.

    def module_of(self, path: Path) -> str:
        parts = path.relative_to(self.package.parent).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")


def find_change(base: Base) -> Change:
    package, python, native, has_data = base.target_package, {}, {}, False
    try:
        for path, old in _older_versions(base):
            new = path.read_bytes() if path.is_file() else b""
            if old == new:
                continue
            if path.suffix in _NATIVE:
                native[path] = changed_lines(old, new)
            elif path.suffix == ".so":
                native[path] = [1]
            elif path.suffix != ".py":
                has_data = True
            elif (statements := _statements(path, old, new)) or not is_same_code(old, new):
                python[path] = statements
    except OSError as error:
        raise CheckError(f"cannot read {error.filename}: {error.strerror}") from error
    return Change(base.project, package, python, native, has_data)


def _statements(path: Path, old: bytes, new: bytes) -> list[Statement]:
    try:
        return changed_statements(old, new, str(path))
    except (SyntaxError, ValueError) as error:
        raise CheckError(f"{path} does not compile: {type(error).__name__}: {error}") from error


def _older_versions(base: Base) -> Iterator[tuple[Path, bytes]]:
    """Each of the target's files that counts and may differ, with the base's content."""
    package = base.target_package

    def counts(path: Path) -> bool:
        is_read = path.suffix not in _NEVER_READ and path.name != _GENERATED
        return path.suffix in _NATIVE or (is_read and path.is_relative_to(package))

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
