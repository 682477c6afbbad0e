"""A task of one layer's Hypothesis state machine: it searches, and shrinks what it finds."""

from contextlib import suppress
from typing import Any

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky, Unsatisfiable
from hypothesis.stateful import run_state_machine_as_test

from kvcheck.drivers.driver import TaskContext
from kvcheck.layers import layer_named
from kvcheck.lockstep.machine import RULES_PER_EXAMPLE
from kvcheck.lockstep.step import Lockstep
from kvcheck.model.configuration import Setup
from kvcheck.model.failure import Failure
from kvcheck.model.files import cache_directory
from kvoracle import Violation

_SHRINKING_STEPS = 1500  # After that many, the reducer gets further in the same time.
_Phase = hypothesis.Phase


class _Stop(BaseException):
    """Leaves Hypothesis at once. It would take an `Exception` for a failure."""


def run_machine(context: TaskContext) -> None:
    task, watcher = context.task, _FailureWatcher(context)
    layer = layer_named(task.configuration.layer)
    machine, start = layer.machine(task.configuration), watcher.start
    excluded = frozenset(task.excluded)  # Hypothesis needs the same draws to mean the same calls.
    set_hypothesis_home_dir(cache_directory() / "hypothesis")
    # Every setting is given, so that neither CI=true nor a profile changes what a seed means.
    settings = hypothesis.settings(
        max_examples=max(4, int(task.step_count) // 16),
        stateful_step_count=RULES_PER_EXAMPLE,
        phases=[_Phase.generate, _Phase.target, _Phase.shrink],
        report_multiple_bugs=False,
        database=None,  # See `kvcheck.search.remembered`, which serves every driver.
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )

    @hypothesis.seed(task.seed)
    def build() -> Any:
        return machine(
            layer, task.configuration, start, watcher.failed, excluded, watcher.before_call
        )

    # A target that does not repeat itself is flaky to Hypothesis. Its failures still count.
    with suppress(_Stop, Violation, Flaky, Unsatisfiable):
        run_state_machine_as_test(build, settings=settings)  # type: ignore[arg-type]
    if watcher.shortest is not None:
        context.send(watcher.shortest)


class _FailureWatcher:
    """Lets the first new failure that ends a sequence through to Hypothesis, to be shrunk."""

    def __init__(self, context: TaskContext) -> None:
        self.shortest: Failure | None = None
        self._context = context
        self._layer = layer_named(context.task.configuration.layer)
        self._shrinking_left = 0.0

    def start(self, setup: Setup) -> Lockstep:
        self._shrinking_left -= self._layer.replay_cost(0)
        if self.shortest and self._shrinking_left < 0:
            raise _Stop
        return self._context.loaded.start(setup)

    def before_call(self) -> None:
        self._shrinking_left -= self._layer.step_cost
        if self._shrinking_left < 0 if self.shortest else self._context.is_spent():
            raise _Stop

    def failed(self, failure: Failure) -> None:
        context = self._context
        if self.shortest is None:
            context.report(failure)
            if not failure.ends_sequence:
                return
            if (failure.code_path, failure.symptom) in context.task.known:
                raise _Stop  # Shrinking it again would show nothing new.
            context.stop_counting()
            cost = context.loaded.target.step_cost(context.task.configuration)
            self.shortest, self._shrinking_left = failure, _SHRINKING_STEPS / cost
        if failure.explains(self.shortest):
            if len(failure.trace.steps) <= len(self.shortest.trace.steps):
                self.shortest = failure
            raise failure.violation
