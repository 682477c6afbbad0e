"""From settings to the plan of a search: the same for the command line and for pytest."""

from dataclasses import replace

from kvcheck.drivers.driver import Driver
from kvcheck.drivers.run import Run
from kvcheck.errors import CheckError
from kvcheck.model.files import cache_directory
from kvcheck.search.aim.corpus import read_corpus
from kvcheck.search.aim.driver import AimedRun
from kvcheck.search.aim.waypoints import goals_of
from kvcheck.search.base.location import find_base
from kvcheck.search.baseline.entries import Baseline
from kvcheck.search.baseline.file import read_baseline
from kvcheck.search.change.files import find_change
from kvcheck.search.plan import Plan
from kvcheck.search.worker import TargetSpec
from kvcheck.settings.declaration import Settings
from kvcheck.targets import DEFAULT

_MOST_AIMED_AT = 5000  # Statements. A change beyond that, such as a release, is everywhere.


def target_of(settings: Settings) -> TargetSpec:
    hang_seconds = settings.hang_seconds or TargetSpec.hang_seconds
    return TargetSpec(settings.target or DEFAULT, settings.device or "cpu", hang_seconds)


def plan_of(settings: Settings, driver: Driver) -> Plan:
    path, updates = settings.baseline, bool(settings.update_baseline)
    target, selection = target_of(settings), settings.selection()
    base = find_base(settings.base, target.name) if settings.base and not updates else None
    if settings.fail_on_unexecuted and settings.base is None:
        raise CheckError("--fail-on-unexecuted needs --base, to know what has changed")
    return Plan(
        target,
        driver,
        selection,
        settings.budget(driver.default_work(selection)),
        settings.chosen_seed(),
        waste_fails=bool(settings.fail_on_waste),
        baseline=read_baseline(path) if path and (path.exists() or not updates) else Baseline(),
        base=base,
        needs_every_line=bool(settings.fail_on_unexecuted),
        retries=updates and not driver.ends,  # A baseline needs every symptom of a fault.
    )


def with_change(plan: Plan, settings: Settings) -> Plan:
    """With a base, it records the changed lines, and `run` aims at them."""
    if plan.base is None:
        return plan
    change = find_change(plan.base)
    plan = replace(plan, target=replace(plan.target, change=change))
    is_small = 0 < sum(map(len, change.python.values())) <= _MOST_AIMED_AT
    # No line tells what runs native code or reads data.
    if not isinstance(plan.driver, Run) or not is_small or change.native or change.has_data:
        return plan
    goals = goals_of(change)
    # A seed would not repeat if earlier runs had a say in it.
    usual = cache_directory() / "corpus" if settings.seed is None else None
    corpus = (root := settings.corpus or usual) and root / change.project.name
    traces = read_corpus(corpus, goals) if corpus else ()
    return replace(plan, driver=AimedRun(goals, traces), corpus=corpus)
