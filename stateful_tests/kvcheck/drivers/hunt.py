"""The worker's side of a search: a machine that reports what it finds and carries on."""

import time
from typing import Any, NamedTuple

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.stateful import run_state_machine_as_test

from kvcheck.bench import Bench, Selection
from kvcheck.configuration import Configuration
from kvcheck.drivers.machines import STEPS_PER_EXAMPLE, machine_for
from kvcheck.drivers.walk import Walk
from kvcheck.failures import Exclusion, Failure
from kvcheck.files import cache_directory
from kvcheck.picks import Picks
from kvcheck.worker import emit


class Survey(NamedTuple):
    costs: dict[Configuration, float]
    unchecked: dict[Configuration, set[str]]
    waste_fails: bool
    details: dict[str, Any]


class Shift(NamedTuple):
    """One turn of one configuration."""

    configuration: Configuration
    seed: int
    step_count: int
    seconds: float
    excluded: set[Exclusion]


def survey(bench: Bench, selection: Selection) -> Survey:
    target, configurations = bench.target, bench.configurations(selection)
    return Survey(
        {c: target.step_cost(c) for c in configurations},
        {c: Walk(bench, c, Picks(b"")).lockstep.unchecked_operations() for c in configurations},
        target.waste_fails,
        target.details(),
    )


def hunt(bench: Bench, shift: Shift) -> int:
    """Emits each failure that is new to this shift. Returns the number of settles."""
    last_step = bench.journal.step_count + shift.step_count
    deadline = time.monotonic() + shift.seconds
    settles_before = bench.monitor.settle_count
    seen = set()

    def on_failure(failure: Failure) -> None:
        if failure.ends_sequence:
            shift.excluded.add(failure.exclusion)
        elif failure.symptom in seen:
            return
        seen.add(failure.symptom)
        emit(failure)

    def is_spent() -> bool:
        return bench.journal.step_count >= last_step or time.monotonic() >= deadline

    machine = machine_for(shift.configuration)
    set_hypothesis_home_dir(cache_directory() / "hypothesis")
    # Every setting is given, so that neither CI=true nor a profile changes what a seed means.
    settings = hypothesis.settings(
        max_examples=1 + -(-shift.step_count // (STEPS_PER_EXAMPLE - 1)),
        stateful_step_count=STEPS_PER_EXAMPLE,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )

    @hypothesis.seed(shift.seed)
    def build_machine() -> Any:
        return machine(bench, shift.configuration, on_failure, shift.excluded, is_spent)

    run_state_machine_as_test(build_machine, settings=settings)  # type: ignore[arg-type]
    return bench.monitor.settle_count - settles_before
