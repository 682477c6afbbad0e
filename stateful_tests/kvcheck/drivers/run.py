"""`kvcheck run`: short sequences, all under the sync watch.

Some come from the Hypothesis machines. The others come from a plain seed, which draws from the same
generators and takes more steps in a second.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from kvcheck.drivers.budget import RoundRobin, Shares
from kvcheck.drivers.driver import Driver, Task
from kvcheck.drivers.machines import run_machine
from kvcheck.drivers.sequence import run_sequences
from kvcheck.layers import layer_named
from kvcheck.model.configuration import Configuration
from kvcheck.model.statistics import Statistics

LENGTH = 50
_TASK_STEPS = 4 * LENGTH
_MACHINE_EVERY = 4  # Of one configuration's tasks.


class Run(Driver):
    def tasks(self, shares: Shares, so_far: Statistics) -> Iterator[Task]:
        turns, done = RoundRobin(shares), Counter[Configuration]()
        while True:
            configuration = turns.next()
            task = next_task(shares, configuration, done[configuration])
            turns.charge(configuration, task.step_count)
            done[configuration] += 1
            yield task


def task_steps(shares: Shares, configuration: Configuration, is_first: bool) -> int:
    """The first is short, so that every configuration is reached early on."""
    steps, fair_share = LENGTH if is_first else _TASK_STEPS, max(10, shares.fair_share)
    step_count = min(fair_share, steps, max(20, 3 * steps / shares.costs[configuration]))
    return int(step_count) * layer_named(configuration.layer).length_factor


def next_task(shares: Shares, configuration: Configuration, tasks_done: int) -> Task:
    # Staggered, so that the machines have their share of a short run too.
    turn = 1 + tasks_done + list(shares.costs).index(configuration)
    length = LENGTH * layer_named(configuration.layer).length_factor
    job = run_machine if turn % _MACHINE_EVERY == 0 else partial(run_sequences, length=length)
    return Task(job, configuration, task_steps(shares, configuration, not tasks_done))
