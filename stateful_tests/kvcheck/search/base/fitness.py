"""Whether the target still has all that can be checked in the base."""

from kvcheck.errors import CheckError
from kvcheck.search.base.process import BaseProcess
from kvcheck.search.plan import Plan
from kvcheck.search.worker import Worker
from kvcheck.targets.loaded import LoadedTarget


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
            f"the {shape[0]} layer's {shape[1]} variant can be checked in --base {plan.base.name}, "
            f"and not in the target: {lacking[shape]}"
        )
