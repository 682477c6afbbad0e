"""Turns a target's name into the folder that holds its `sglang` package. Nothing is imported."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from kvcheck.errors import CheckError
from kvcheck.targets.sglang import wheels

REQUIRED_PACKAGES = ("msgspec", "packaging")
UNKNOWN_VERSION = "unknown"

_VERSION = re.compile(r"[0-9]+(\.[0-9]+)*((a|b|rc)[0-9]+)?(\.post[0-9]+)?(\.dev[0-9]+)?")
_VERSION_ASSIGNMENT = re.compile(
    r"""^(?:__version__ = )?(?:__)?version(?:__)? = ["'](.+)["']""", re.M
)


@dataclass(frozen=True)
class Source:
    package: Path
    """The `sglang` package directory, as an absolute path."""
    version: str
    """`UNKNOWN_VERSION` for a checkout that records none."""


def locate(spec: str) -> Source:
    """Find `sglang`, `sglang==VERSION`, or the path of a wheel, unpacked wheel or checkout."""
    for name in REQUIRED_PACKAGES:
        if importlib.util.find_spec(name) is None:
            raise CheckError(f"loading SGLang needs {name}: pip install 'kvcheck[sglang]'")
    try:
        package = _package_in(_folder_for(spec), spec)
        return Source(package, _version_of(package))
    except OSError as error:
        raise CheckError(f"cannot read {spec}: {error.strerror}") from error


def _folder_for(spec: str) -> Path:
    if spec == "sglang":
        return _installed_package()
    if spec.startswith("sglang=="):
        version = spec.removeprefix("sglang==")
        if not _VERSION.fullmatch(version):
            raise CheckError(f"{version!r} is not an exact version, as in sglang==0.5.20")
        return wheels.fetch(version)
    path = Path(spec).expanduser()
    if not spec or not path.exists():
        raise CheckError(f"{spec!r} is not sglang, sglang==VERSION or a path that exists")
    if path.is_dir():
        return path
    if path.suffix != ".whl":
        raise CheckError(f"{spec} is neither a folder nor a wheel")
    return wheels.unpack(path)


def _installed_package() -> Path:
    found = importlib.util.find_spec("sglang")
    # A checkout named sglang in the current folder is found too, as a package with no origin.
    if found is None or found.origin is None:
        raise CheckError(
            "SGLang is not installed: name a release (sglang==0.5.20) or a checkout (./sglang)"
        )
    return Path(found.origin).parent


def _package_in(folder: Path, spec: str) -> Path:
    for package in (folder, folder / "sglang", folder / "python" / "sglang"):
        if (package / "__init__.py").is_file() and (package / "srt" / "mem_cache").is_dir():
            return package.resolve()
    raise CheckError(f"{spec} is not SGLang: it has no sglang package with srt/mem_cache")


def _version_of(package: Path) -> str:
    for file in (package / "_version.py", package / "version.py"):
        if file.is_file() and (found := _VERSION_ASSIGNMENT.search(file.read_text("latin-1"))):
            return found[1]
    for folder in package.parent.glob("sglang-*.dist-info"):
        return folder.name.removeprefix("sglang-").removesuffix(".dist-info")
    return UNKNOWN_VERSION
