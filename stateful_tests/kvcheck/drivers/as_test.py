"""A machine as an ordinary Hypothesis test, with its profile, database and shrinking."""

from pathlib import Path
from typing import Any

import hypothesis
from hypothesis.stateful import run_state_machine_as_test

from kvcheck.bench import Bench
from kvcheck.configuration import Configuration
from kvcheck.display import format_finding
from kvcheck.drivers.machines import STEPS_PER_EXAMPLE, machine_for
from kvcheck.drivers.replay import replay
from kvcheck.failures import Failure
from kvcheck.findings import Finding
from kvcheck.reducer import Reducer
from kvoracle import Violation


def check_as_test(bench: Bench, configuration: Configuration, out: Path, **settings: Any) -> None:
    """Raises each broken property as its own type, with the shrunk sequence as a note."""
    latest: dict[type[Violation], Failure] = {}

    def on_failure(failure: Failure) -> None:
        latest[type(failure.violation)] = failure
        raise failure.violation

    def build_machine() -> Any:
        return machine_for(configuration)(bench, configuration, on_failure)

    # The database key comes from the factory's source, which is the same for all. This is how
    # Hypothesis's own pytest plugin tells parametrised tests apart.
    identity = f"{bench.target.name} {configuration}".encode()
    vars(build_machine)["_hypothesis_internal_add_digest"] = identity
    quiet = hypothesis.Verbosity.quiet  # Hypothesis would print bytes; the note has the steps.
    chosen = hypothesis.settings(stateful_step_count=STEPS_PER_EXAMPLE, verbosity=quiet, **settings)
    try:
        run_state_machine_as_test(build_machine, settings=chosen)  # type: ignore[arg-type]
    except (Violation, ExceptionGroup) as error:
        for failure in latest.values():
            reducer = Reducer(failure, lambda t: replay(bench, t, skip_illegal=True).failures)
            finding = Finding(reducer.reduce())
            finding.save(out, bench.target.name)
            error.add_note(f"\n{format_finding(finding, bench.target.name, bench.target.device)}")
        raise
