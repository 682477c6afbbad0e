"""A release of an engine as a checkout that a test may change."""

import shutil
from pathlib import Path
from typing import NamedTuple

from kvcheck.targets import engine_by_name
from kvcheck.targets.loading.source import locate, torch_pin


class Change(NamedTuple):
    what: str  # one plain sentence: what goes wrong (or changes), and when
    file: str  # relative to the engine's package
    edits: tuple[tuple[str, str], ...]  # (old, new); each `old` occurs exactly once in the file


class Checkout:
    """`folder` is the target. All in it is a link, until `own` is asked for it."""

    def __init__(self, folder, release):
        engine = engine_by_name(release).project
        self._package = folder / engine.name
        self._package.symlink_to(package := locate(engine, release).package)
        project = f'name = "{engine.name}"\ndependencies = ["torch{torch_pin(engine, package)}"]\n'
        (folder / "pyproject.toml").write_text(f"[project]\n{project}")
        self.own("__init__.py")

    def own(self, name):
        """The path of a file that may be written or deleted. It need not exist."""
        path = self._package
        for part in Path(name).parts:
            if path.is_symlink():
                original = path.resolve()
                path.unlink()
                path.mkdir()
                for entry in original.iterdir():
                    (path / entry.name).symlink_to(entry)
            path /= part
        if path.is_symlink():
            original = path.resolve()
            path.unlink()
            shutil.copy(original, path)
        return path

    def apply(self, change):
        for old, new in change.edits:
            self.edit(change.file, old, new)

    def edit(self, name, old, new):
        source = (path := self.own(name)).read_text()
        assert source.count(old) == 1
        path.write_text(source.replace(old, new))
