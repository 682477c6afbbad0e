"""What `--base` names, and whether that is fit to compare the target with."""

from pathlib import Path
from typing import NamedTuple

from kvcheck.errors import CheckError
from kvcheck.search.base.revision import Revision, find_revision
from kvcheck.targets import ENGINES, engine_by_name, engine_of
from kvcheck.targets.loading.project import Project
from kvcheck.targets.loading.source import locate


class Base(NamedTuple):
    name: str  # As it was typed.
    project: Project
    package: Path
    target_package: Path
    revision: Revision | None = None


def find_base(name: str, target: str) -> Base:
    # A user's module could import its engine from anywhere, the target's own folder included.
    if (engine := engine_of(target.strip())) is None or (project := engine.project) is None:
        titles = ", ".join(each.project.title for each in ENGINES if each.project)
        raise CheckError(f"--base is for {titles}; give {target} a baseline instead")
    target_package = locate(project, target.strip()).package
    is_named_or_there = engine_by_name(name) or Path(name).expanduser().exists()
    is_checkout = not engine_by_name(target.strip())
    revision = (
        find_revision(target_package, name) if is_checkout and not is_named_or_there else None
    )
    place = str(revision.export(project, target_package)) if revision else name
    if (package := locate(project, place).package) == target_package:  # It would excuse anything.
        raise CheckError(f"--base {name} is the same code as the target")
    return Base(name, project, package, target_package, revision)
