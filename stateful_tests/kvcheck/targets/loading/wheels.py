"""Fetches and unpacks an engine's wheels into the cache, where each is either whole or absent."""

import fcntl
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from kvcheck.errors import CheckError
from kvcheck.model.files import cache_directory
from kvcheck.targets.loading.project import Project

# The code that we run is pure Python, so a wheel built for Linux serves on any machine.
_ANY_LINUX_WHEEL = (
    "--python-version=3.11",
    "--implementation=cp",
    "--ignore-requires-python",
    *(f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 45)),
)
_STDERR = 2
_NETWORK_FAILURE = re.compile(r"connection broken|Connection\w*Error|SSLError|timed out", re.I)


def fetch(project: Project, version: str) -> Path:
    """The folder in which that release's wheel is unpacked. `version` must be validated."""
    release = f"{project.name}=={version}"

    def fill(scratch: Path, destination: Path) -> None:
        print(f"kvcheck: downloading {release}", file=sys.stderr, flush=True)
        _extract(project, _download(release, scratch), destination)

    # A wheel's native tree core is built for one Python.
    return cached(project, f"{version}-{sys.implementation.cache_tag}", fill)


def unpack(project: Project, wheel: Path) -> Path:
    """The folder in which `wheel` is unpacked, chosen by content: a rebuilt wheel gets its own."""
    with wheel.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return cached(project, f"wheel-{digest[:16]}", lambda _, into: _extract(project, wheel, into))


def cached(project: Project, name: str, fill: Callable[[Path, Path], None]) -> Path:
    """That folder of the cache. `fill` is given a scratch folder and the one to make."""
    folder = cache_directory().absolute() / project.name / name
    # Hypothesis parses every loaded module for constants, unless its path has this component.
    unpacked = folder / "site-packages"
    try:
        if unpacked.is_dir():
            return unpacked
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if unpacked.is_dir():
                return unpacked
            for abandoned in folder.glob("draft-*"):  # Left by a process that was killed.
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix="draft-", dir=folder) as scratch:
                draft = Path(scratch) / "unpacked"
                fill(Path(scratch), draft)
                draft.rename(unpacked)
    except OSError as error:
        raise CheckError(
            f"cannot write {folder}: {error.strerror} (KVCHECK_CACHE_DIR moves the cache)"
        ) from error
    return unpacked


def _extract(project: Project, wheel: Path, destination: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            if f"{project.name}/__init__.py" not in archive.namelist():
                raise CheckError(
                    f"{wheel.name} is not {project.title}: it has no {project.name} package"
                )
            names = archive.namelist()
            kept = [name for name in names if name.endswith((".py", ".dist-info/METADATA"))]
            archive.extractall(destination, kept if project.python_only else names)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise CheckError(f"{wheel.name} is a broken wheel: {error}") from error


def _download(release: str, folder: Path) -> Path:
    for platform_options in ((), _ANY_LINUX_WHEEL):
        output = _run_pip(release, folder, platform_options)
        if output is None:
            for wheel in folder.glob("*.whl"):
                return wheel
            raise CheckError(f"pip reported success for {release} but saved no wheel")
        if _NETWORK_FAILURE.search(output):
            raise CheckError(
                f"cannot download {release}: pip cannot reach its index "
                "(offline, name a wheel's path)"
            )
        if "No matching distribution" not in output:
            last_line = output.strip().rpartition("\n")[2].removeprefix("ERROR: ")
            raise CheckError(f"cannot download {release}: pip says: {last_line}")
    raise CheckError(f"pip finds no wheel of {release}{_newest_versions(output or '')}")


def _run_pip(release: str, folder: Path, platform_options: Sequence[str]) -> str | None:
    """What pip said if it failed, else None."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
    command += ["--disable-pip-version-check", "--no-input", "--no-color", *platform_options]
    command += ["--dest", str(folder), release]
    # pip draws its progress bar on stdout, which is for our reports. Its errors are on stderr.
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=_STDERR, stderr=subprocess.PIPE, errors="replace"
    )
    # Learnt by running it. After `find_spec("pip")` setuptools believes that it is inside pip and
    # can no longer be imported, which some releases need.
    if "No module named pip" in done.stderr:
        raise CheckError(
            f"fetching {release} needs pip: run python -m ensurepip, or name a wheel's path"
        )
    return None if done.returncode == 0 else done.stderr


def _newest_versions(pip_output: str) -> str:
    listed = re.search(r"\(from versions: ([0-9].*)\)", pip_output)
    return f"; the newest it sees: {', '.join(listed[1].split(', ')[-3:])}" if listed else ""
