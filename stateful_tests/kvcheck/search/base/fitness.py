"""Whether a base is fit to compare the target with."""

from kvcheck.errors import CheckError
from kvcheck.search.base.process import BaseProcess
from kvcheck.search.plan import Plan
from kvcheck.search.worker import Worker
from kvcheck.targets import ENGINES, engine_of
from kvcheck.targets.loaded import LoadedTarget
from kvcheck.targets.loading.source import locate


def check_base(base: str, target: str) -> None:
    """A base that is really the target would excuse every finding."""
    # A user's module could import its engine from anywhere, the target's own folder included.
    if (engine := engine_of(target.strip())) is None or engine.project is None:
        titles = ", ".join(each.project.title for each in ENGINES if each.project)
        raise CheckError(f"--base is for {titles}; give {target} a baseline instead")
    if locate(engine.project, base).package == locate(engine.project, target.strip()).package:
        raise CheckError(f"--base {base} is the same code as the target")


def check_nothing_lost(plan: Plan) -> None:
    """A change must not pass by putting a part of the engine out of kvcheck's reach."""
    if plan.base is None:
        return
    with Worker(plan.target) as worker:
        lacking = worker.run(LoadedTarget.lacking, plan.selection)
    if not lacking:
        return
    with BaseProcess(plan.target, plan.base) as base:
        lost = base.having(list(lacking))
    for shape in lost:
        raise CheckError(
            f"the {shape[0]} layer's {shape[1]} variant can be checked in --base {plan.base}, "
            f"and not in the target: {lacking[shape]}"
        )
