"""A git revision as the base. Its package is copied to the cache, and the checkout is only read."""

import io
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

from kvcheck.errors import CheckError
from kvcheck.targets.loading.project import Project
from kvcheck.targets.loading.wheels import cached


@dataclass(frozen=True)
class Revision:
    repository: Path
    commit: str

    def export(self, project: Project, package: Path) -> Path:
        """The folder of that package, as the commit has it."""
        tree = f"{self.commit}:{package.relative_to(self.repository).as_posix()}"

        def fill(scratch: Path, destination: Path) -> None:
            packed = _git(self.repository, "archive", "--format=zip", "-0", tree)
            with zipfile.ZipFile(io.BytesIO(packed)) as archive:
                archive.extractall(destination / project.name)

        tree_id = _git(self.repository, "rev-parse", "--verify", tree).decode().strip()
        return cached(project, f"tree-{tree_id}", fill)

    def touched_files(self) -> list[Path]:
        """All that may differ from the commit, whether committed, staged or new."""
        changed = _git(self.repository, "diff-index", "--name-only", "-z", self.commit, "--")
        new = _git(self.repository, "ls-files", "--others", "--exclude-standard", "-z")
        names = (changed + new).decode(errors="surrogateescape").split("\0")
        return [self.repository / name for name in sorted(set(names) - {""})]

    def content(self, path: Path) -> bytes:
        """Empty for a file that the commit lacks."""
        name = path.relative_to(self.repository).as_posix()
        return _tried(self.repository, "cat-file", "blob", f"{self.commit}:{name}") or b""


def find_revision(package: Path, name: str) -> Revision | None:
    """Where the checkout's history left that revision's, so that later work there is no change.

    None if the package is in no git checkout.
    """
    if _tried(package, "ls-files", "--error-unmatch", "__init__.py") is None:
        return None
    repository = Path(_git(package, "rev-parse", "--show-toplevel").decode().rstrip("\n"))
    asked = _tried(repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    if asked is None:
        raise CheckError(
            f"--base {name} is no path, and no revision in {repository}: does it need a git fetch?"
        )
    # A shallow clone may not reach back to where they parted.
    parting = _tried(repository, "merge-base", "HEAD", asked.decode().strip())
    return Revision(repository, (parting or asked).decode().strip())


def _git(folder: Path, *arguments: str) -> bytes:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    except OSError as error:
        raise CheckError(f"cannot run git: {error.strerror}") from error
    if done.returncode:
        raise _GitRefused(
            f"git {arguments[0]} says: {done.stderr.decode(errors='replace').strip()}"
        )
    return done.stdout


def _tried(folder: Path, *arguments: str) -> bytes | None:
    try:
        return _git(folder, *arguments)
    except _GitRefused:
        return None


class _GitRefused(CheckError):
    pass
