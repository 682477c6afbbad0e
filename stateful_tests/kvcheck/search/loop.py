"""Has the worker carry out a driver's tasks until the budget is spent, and counts what they did."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from kvcheck.drivers.budget import Budget, Shares
from kvcheck.drivers.driver import Driver, Task, TaskContext
from kvcheck.errors import CheckError
from kvcheck.lockstep.journal import StepsNotKept
from kvcheck.model.configuration import Configuration
from kvcheck.model.failure import CodePath, Exclusion, Failure
from kvcheck.model.statistics import Statistics
from kvcheck.search.change import recorder
from kvcheck.search.child import emit
from kvcheck.search.collector import Collector
from kvcheck.search.worker import TargetLost, Worker
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import properties

_IDLE_TASKS = 20  # After this many in a row without a step, a configuration is given up.


class SearchLoop:
    def __init__(
        self, worker: Worker, collector: Collector, statistics: Statistics, retries: bool
    ) -> None:
        """With `retries`, each task tries again what has failed, to meet its other symptoms."""
        self.steps_due = math.inf
        self._worker, self._collector, self._statistics = worker, collector, statistics
        self._retries = retries
        self._fatal: set[Exclusion | None] = set()  # Each costs a process, so it is never retried.
        # The task, with the time and the step count at its start.
        self._running: tuple[Task, float, int] | None = None

    def run(
        self,
        driver: Driver,
        costs: dict[Configuration, float],
        budget: Budget,
        seed: int,
        should_stop: Callable[[], bool],
    ) -> None:
        so_far, shares, idle = (
            self._statistics,
            Shares(costs, budget, seed),
            Counter[Configuration](),
        )
        for number, task in enumerate(driver.tasks(shares, so_far)):
            self.steps_due = shares.steps_expected
            chosen, steps_before = task.configuration, so_far.steps
            steps_left = shares.steps_left[chosen]
            task.step_count = min(task.step_count, steps_left, shares.steps - steps_before)
            task.seconds = budget.seconds - so_far.seconds
            if min(task.step_count, task.seconds) <= 0 or should_stop():
                return
            task.seed, task.known = seed << 32 | number, self._collector.symptoms()
            task.avoided = self._collector.settings_to_avoid(chosen.layer)
            task.excluded = {exclusion for c, exclusion in so_far.left_out if c == chosen}
            if self._retries:
                task.excluded &= self._fatal
            self._take(task, costs[chosen], should_stop)
            taken = so_far.steps - steps_before
            idle[chosen] = 0 if taken else idle[chosen] + 1
            shares.steps_left[chosen] = steps_left - taken if idle[chosen] < _IDLE_TASKS else 0

    def running_task(self) -> Statistics:
        """As much as the parent can see of it: its steps and its time so far."""
        seen = Statistics()
        if self._running is not None:
            task, began, steps_before = self._running
            seen.seconds = time.monotonic() - began
            steps = min(self._worker.step_count - steps_before, task.step_count)
            seen.steps_by_configuration[task.configuration] = int(steps)
        return seen

    def _take(self, task: Task, cost: float, should_stop: Callable[[], bool]) -> None:
        failures: list[Failure] = []
        try:
            self._carry_out(task, failures)
            for failure in failures:
                self._note(task.configuration, failure)
            failures.sort(key=lambda failure: len(failure.trace.steps))
            while failures:
                self._collector.record(failures.pop(0), cost, shrink=True)
                if should_stop():
                    failures.clear()
        finally:
            for failure in failures:  # After an interrupt.
                self._collector.record(failure, cost, shrink=False)

    def _carry_out(self, task: Task, failures: list[Failure]) -> None:
        worker, done = self._worker, None
        self._running = task, time.monotonic(), worker.step_count
        try:
            try:
                done = worker.run(_do_task, task, on_event=failures.append)
            except StepsNotKept:  # The same seed again, and this time the journal keeps its steps.
                worker.run(_do_task, replace(task, watched=True))
                raise CheckError(
                    "the worker was lost in a sequence that then ran to its end"
                ) from None
        except TargetLost as lost:
            failures.append(lost.failure)
            self._fatal.add(lost.failure.exclusion)
            self._statistics.seconds -= worker.hang_seconds if lost.failure.is_hang else 0
        finally:
            self._statistics.add(done or self.running_task())
            self._running = None

    def _note(self, configuration: Configuration, failure: Failure) -> None:
        if failure.exclusion:
            self._statistics.left_out.add((configuration, failure.exclusion))
        if failure.ends_sequence or isinstance(failure.violation, properties.RefusalNeedless):
            trace = failure.trace
            self._statistics.denied.add((CodePath.of(trace.setup), type(trace.steps[-1])))


def _do_task(loaded: LoadedTarget, task: Task) -> Statistics:
    with recorder.current.recording(always=task.records):
        task.job(context := TaskContext(loaded, task, emit))
    recorder.current.add_to(statistics := context.stop_counting())
    return statistics
