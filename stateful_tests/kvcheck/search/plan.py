"""One search, from what was asked for to its report. Every way in makes a `Plan`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kvcheck.drivers.budget import Budget
from kvcheck.drivers.driver import Driver
from kvcheck.drivers.sequence import NoSetupAccepted, RandomSequence
from kvcheck.errors import CheckError
from kvcheck.layers import layer_named
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.model.configuration import Configuration, Selection
from kvcheck.model.statistics import Statistics
from kvcheck.model.trace import Trace
from kvcheck.search.base.location import Base
from kvcheck.search.base.process import BaseProcess
from kvcheck.search.baseline.entries import Baseline
from kvcheck.search.change import recorder
from kvcheck.search.change.files import Change
from kvcheck.search.change.reach import may_run
from kvcheck.search.collector import Collector
from kvcheck.search.early_end import EarlyEnd
from kvcheck.search.loop import SearchLoop
from kvcheck.search.recheck import Recheck
from kvcheck.search.report import Report, TargetInfo
from kvcheck.search.trace_folder import TraceFolder
from kvcheck.search.worker import TargetSpec, Worker
from kvcheck.targets.loaded import LoadedTarget


class Status(NamedTuple):
    seconds: float = 0.0
    steps: int = 0
    findings: int = 0
    activity: str = "loading"
    steps_due: float = math.inf


# Called often. It asks for the status only when it is time to show it.
Show = Callable[[Callable[[], Status]], None]


@dataclass(frozen=True)
class Plan:
    target: TargetSpec
    driver: Driver
    selection: Selection
    budget: Budget
    seed: int
    waste_fails: bool = False
    baseline: Baseline = field(default_factory=Baseline)
    base: Base | None = None
    needs_every_line: bool = False  # Of the change, to have run.
    corpus: Path | None = None  # Where an aimed search keeps its sequences.
    retries: bool = False  # Go on trying the commands that have failed.
    ends_when_red: bool = False
    replay_first: tuple[Trace, ...] = ()

    def carry_out(
        self,
        out: TraceFolder | None = None,
        show: Show = lambda status: None,
        should_stop: Callable[[Report], object] = lambda report: False,
    ) -> Report:
        """An interrupt, or an error after a finding, is noted in the report and not raised.

        `should_stop` may end the search before its budget does.
        """
        report = Report(self.target.name, self.target.device, [self.seed], self.waste_fails)
        report.change, report.needs_every_line = self.target.change, self.needs_every_line
        if self.ends_when_red:
            should_stop = EarlyEnd().is_due
        worker = Worker(self.target)
        base = BaseProcess(self.target, self.base) if self.base else None
        collector = Collector(worker, report, out, base)
        loop = SearchLoop(worker, collector, report.statistics, self.retries)
        worker.on_tick = lambda: show(lambda: _status(report, loop, collector))
        try:
            with worker, base or nullcontext():
                costs = self._inspect_target(worker, report)
                if report.change is not None and not worker.run(_may_run, report.change):
                    report.is_untouched = True
                    return report
                recheck = Recheck(worker, collector, costs, self.selection.options)
                recheck.of_baseline(self.baseline, report)
                recheck.of_earlier_failures(self.replay_first)
                budget = replace(self.budget, work=self.budget.work * report.info.default_work)
                loop.run(self.driver, costs, budget, self.seed, lambda: bool(should_stop(report)))
                collector.note_sources()
        except KeyboardInterrupt:
            report.interrupted = True
        except CheckError as error:
            if not report.findings:
                raise
            report.interrupted, report.error = True, str(error)
        return report

    def _inspect_target(self, worker: Worker, report: Report) -> dict[Configuration, float]:
        """Returns what is to be searched, each with the cost of its steps."""
        costs, report.info, waste_fails, at_start_up = worker.run(
            _describe, self.driver, self.selection
        )
        # With something to compare with, waste that is left over is a change for the worse.
        report.waste_fails |= waste_fails or self.base is not None or self.baseline.path is not None
        statistics = report.statistics
        statistics.add(at_start_up)
        for configuration in costs:  # So that what is never reached shows as 0.
            statistics.steps_by_configuration[configuration] = 0
            for case in layer_named(configuration.layer).hard_cases:
                if case.is_possible_with(configuration.features):
                    statistics.hard_cases[case.name] = 0
        return costs


def _describe(
    loaded: LoadedTarget, driver: Driver, selection: Selection
) -> tuple[dict[Configuration, float], TargetInfo, bool, Statistics]:
    target, configurations = loaded.target, driver.configurations(loaded, selection)
    with recorder.current.recording():
        unchecked = _unchecked_operations(loaded, configurations)
        configurations = list(unchecked)
        _check_start_up(loaded, configurations, selection)
    info = TargetInfo(
        target.engine_name, unchecked, target.adapted_layers, target.default_work, target.root
    )
    costs = {c: target.step_cost(c) for c in configurations}
    recorder.current.add_to(at_start_up := Statistics())
    at_start_up.details.update(loaded.about_deployment | target.details())
    return costs, info, target.waste_fails, at_start_up


def _unchecked_operations(
    loaded: LoadedTarget, configurations: list[Configuration]
) -> dict[Configuration, set[str]]:
    """Of those that start. Features that the user has named may be refused in some of them."""
    unchecked = {}
    for each in configurations:
        try:
            sequence = RandomSequence(loaded, each, SeededChoices(0))
            unchecked[each] = sequence.lockstep.unchecked_operations()
        except NoSetupAccepted:
            if not (each.forces_features or each.sure_features) or (
                each == configurations[-1] and not unchecked
            ):
                raise
    return unchecked


def _may_run(loaded: LoadedTarget, change: Change) -> bool:
    return may_run(change)


def _check_start_up(
    loaded: LoadedTarget, configurations: list[Configuration], selection: Selection
) -> None:
    """A refused setup is drawn again, so a start-up that broke on one switch would pass unseen."""
    drawing = [c for c in reversed(configurations) if c.settings and selection.features is None]
    first_of_variant = {c.variant: c for c in drawing}.values()
    for each in {(c.variant, c.page_size > 1, c.options): c for c in drawing}.values():
        plain = replace(each, features=(), forces_features=True)
        probes = [plain, *(replace(plain, features=(feature,)) for feature in each.features)]
        # The user's own options may rule a setting out.
        settings = each.settings if each in first_of_variant and not selection.options else ()
        for name, values, _, _, feature in (
            s for s in settings if s.feature in (None, *each.features)
        ):
            options, features = (*each.options, (name, values[0])), (feature,) if feature else ()
            probes.append(replace(plain, options=options, features=features))
        for probe in probes:
            RandomSequence(loaded, probe, SeededChoices(0))


def _status(report: Report, loop: SearchLoop, collector: Collector) -> Status:
    done, running = report.statistics, loop.running_task()
    activities = [f"{c.layer} {c.variant} P={c.page_size}" for c in running.steps_by_configuration]
    if failure := collector.shrinking:
        activities = [f"shrinking {failure.violation.name} in {failure.operation}"]
    counts = done.seconds + running.seconds, done.steps + running.steps, len(report.findings)
    return Status(*counts, next(iter(activities), "loading"), loop.steps_due)
