"""What a search needs of a driver. The parent plans tasks, and the worker carries them out."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvcheck.drivers.budget import Shares
from kvcheck.model.configuration import Configuration, Selection
from kvcheck.model.failure import CodePath, Exclusion, Failure, Symptom
from kvcheck.model.statistics import Statistics
from kvcheck.targets.loaded import LoadedTarget


@dataclass
class Task:
    """Some steps in one configuration. The search fills in the fields from `seed` on."""

    job: Callable[["TaskContext"], None]
    configuration: Configuration
    step_count: float
    watched: bool = True
    records: bool = False  # The lines that it runs, even if every changed one has run before.
    seed: int = 0
    seconds: float = math.inf
    excluded: set[Exclusion] = field(default_factory=set)
    known: set[tuple[CodePath, Symptom]] = field(default_factory=set)  # Findings so far.
    # Each is a set of features and settings with which a known fault keeps ending sequences.
    avoided: tuple[frozenset[str], ...] = ()


class TaskContext:
    """The worker's side of a task."""

    def __init__(self, loaded: LoadedTarget, task: Task, send: Callable[[Failure], None]) -> None:
        self.loaded = loaded
        self.task = task
        self.statistics = loaded.statistics = Statistics()
        self.send = send
        self._seen: set[object] = set()
        self._began, self._steps_before = time.monotonic(), loaded.journal.step_count
        self._launches_before = loaded.monitor.watch.launches

    @property
    def step_count(self) -> int:
        return self.loaded.journal.step_count - self._steps_before

    def is_spent(self) -> bool:
        is_late = time.monotonic() - self._began >= self.task.seconds
        return is_late or self.step_count >= self.task.step_count

    def report(self, failure: Failure) -> None:
        """Sends a failure to the parent, once per symptom and exclusion in this task."""
        if failure.exclusion:
            self.task.excluded.add(failure.exclusion)
        if (key := (failure.symptom, failure.exclusion)) not in self._seen:
            self._seen.add(key)
            self.send(failure)

    def stop_counting(self) -> Statistics:
        """Closes the task's statistics, so that later steps, for shrinking, are not counted."""
        loaded, statistics = self.loaded, self.statistics
        if loaded.statistics is statistics:
            loaded.statistics = Statistics()
            statistics.seconds = time.monotonic() - self._began
            statistics.steps_by_configuration[self.task.configuration] = self.step_count
            statistics.launches = loaded.monitor.watch.launches - self._launches_before
            statistics.details.update(loaded.target.details())
        return statistics


class Driver(ABC):
    """Runs in the parent, except for `configurations`, which needs the worker's target."""

    ends = False  # Whether it runs out of tasks by itself, and so needs no budget.

    def configurations(self, loaded: LoadedTarget, selection: Selection) -> list[Configuration]:
        return loaded.configurations(selection)

    def default_work(self, selection: Selection) -> float:
        """How many times the fixed amount of work it does when it is given no budget."""
        return math.inf if self.ends else 1

    @abstractmethod
    def tasks(self, shares: Shares, so_far: Statistics) -> Iterator[Task]:
        """Each is carried out, and added to `so_far`, before the next is asked for."""
