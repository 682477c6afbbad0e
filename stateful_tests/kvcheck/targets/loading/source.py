"""Turns a target's name into the folder that holds an engine's package. Nothing is imported."""

import importlib.util
import re
import tomllib
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from kvcheck.errors import CheckError
from kvcheck.targets.loading import wheels
from kvcheck.targets.loading.project import Project

UNKNOWN_VERSION = "unknown"

_VERSION = re.compile(r"[0-9]+(\.[0-9]+)*((a|b|rc)[0-9]+)?(\.post[0-9]+)?(\.dev[0-9]+)?")
_VERSION_ASSIGNMENT = re.compile(
    r"""^(?:__version__ = )?(?:__)?version(?:__)? = ["'](.+)["']""", re.M
)


@dataclass(frozen=True)
class Source:
    package: Path
    """The package directory, as an absolute path."""
    version: str
    """`UNKNOWN_VERSION` for a checkout that records none."""


def locate(project: Project, spec: str) -> Source:
    """Find `NAME`, `NAME==VERSION`, or the path of a wheel, unpacked wheel or checkout."""
    try:
        if (package := _package_in(project, _folder_for(project, spec))) is None:
            raise CheckError(
                f"{spec} is not {project.title}: "
                f"it has no {project.name} package with {project.marker_folder}"
            )
        return Source(package, _version_of(project, package))
    except OSError as error:
        raise CheckError(f"cannot read {spec}: {error.strerror}") from error


def root_of(package: Path) -> Path:
    """The folder from which an engine's maintainers spell its files."""
    return package.parent.parent if package.parent.name == "python" else package.parent


def torch_pin(project: Project, package: Path) -> SpecifierSet:
    """The releases of torch that the engine asks for. Any, if it does not say."""
    requirements: list[str] = []
    with suppress(OSError, ValueError, KeyError):  # An unpacked wheel has no such file.
        table = tomllib.loads((package.parent / "pyproject.toml").read_text("utf-8"))["project"]
        requirements += table["dependencies"] if table["name"] == project.name else []
    for installed in distributions(name=project.name, path=[str(package.parent)]):
        requirements += installed.requires or []
    for text in requirements:
        with suppress(ValueError):
            needed = Requirement(text)
            if needed.name == "torch" and (not needed.marker or needed.marker.evaluate()):
                return needed.specifier
    return SpecifierSet()


def project_at(path: Path, projects: list[Project]) -> Project:
    """Whose wheel or folder that is. If no one's, a guess, and `locate` says what it lacks."""
    holders = [project for project in projects if _holds(project, path)]
    namesakes = [project for project in projects if project.name in path.name.lower()]
    return (holders or namesakes or projects)[0]


def _holds(project: Project, path: Path) -> bool:
    try:
        if not path.is_file():
            return _package_in(project, path) is not None
        with zipfile.ZipFile(path) as archive:
            return f"{project.name}/__init__.py" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def _folder_for(project: Project, spec: str) -> Path:
    name = project.name
    if spec == name:
        return _installed_package(project)
    if spec.startswith(f"{name}=="):
        version = spec.removeprefix(f"{name}==")
        if not _VERSION.fullmatch(version):
            raise CheckError(
                f"{version!r} is not an exact version, as in {name}=={project.example}"
            )
        return wheels.fetch(project, version)
    path = Path(spec).expanduser()
    if not spec or not path.exists():
        raise CheckError(f"{spec!r} is not {name}, {name}==VERSION or a path that exists")
    if path.is_dir():
        return path
    if path.suffix != ".whl":
        raise CheckError(f"{spec} is neither a folder nor a wheel")
    return wheels.unpack(project, path)


def _installed_package(project: Project) -> Path:
    found = importlib.util.find_spec(project.name)
    # A checkout of that name in the current folder is found too, as a package with no origin.
    if found is None or found.origin is None:
        raise CheckError(
            f"{project.title} is not installed: name a release "
            f"({project.name}=={project.example}) or a checkout (./{project.name})"
        )
    return Path(found.origin).parent


def _package_in(project: Project, folder: Path) -> Path | None:
    for package in (folder, folder / project.name, folder / "python" / project.name):
        if (package / "__init__.py").is_file() and (package / project.marker_folder).is_dir():
            return package.resolve()
    return None


def _version_of(project: Project, package: Path) -> str:
    for file in (package / "_version.py", package / "version.py"):
        if file.is_file() and (found := _VERSION_ASSIGNMENT.search(file.read_text("latin-1"))):
            return found[1]
    for folder in package.parent.glob(f"{project.name}-*.dist-info"):
        return folder.name.removeprefix(f"{project.name}-").removesuffix(".dist-info")
    return UNKNOWN_VERSION
