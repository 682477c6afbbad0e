"""What `--layer scheduler --base RELEASE` says of changes to a copy of that release.

    ci/env python stateful_tests/benchmarks/scheduler_changes.py sglang|vllm [NAME | GROUP]...

The groups are `planted` and `put-back`, which must be red, and `correct`, which must be green. The
search for a fault stops at its first finding of a kind that the release itself does not have, and
the base then judges that. Exits 1 if any verdict is wrong.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import faulty_sglang_scheduler as sglang
import faulty_vllm as vllm
from checkout import Checkout
from kvcheck.drivers.run import Run
from kvcheck.output.text import title
from kvcheck.search.base.verdict import excuse_old_findings
from kvcheck.settings.declaration import Settings
from kvcheck.settings.planning import plan_of

MOVED = "lines-moved"
# The causes of what the unchanged releases have.
OLD_CAUSES = "tight for it", "end of the context", "freed in _preempt_request"


class Engine(NamedTuple):
    base: str
    steps: int
    planted: dict
    put_back: dict
    policies: dict

    @property
    def changes(self):
        return self.planted | self.put_back | self.policies

    @property
    def groups(self):
        correct = [MOVED, *self.policies]
        return {"planted": [*self.planted], "put-back": [*self.put_back], "correct": correct}


ENGINES = {
    "sglang": Engine("sglang==1.0.1", 30_000, sglang.PLANTED, sglang.PUT_BACK, sglang.POLICIES),
    "vllm": Engine("vllm==0.36.0", 100_000, vllm.PLANTED, {}, vllm.POLICIES),
}


def change(folder, engine, name):
    checkout = Checkout(folder, engine.base)
    if name != MOVED:
        checkout.apply(engine.changes[name])
        return
    for file in {each.file for each in engine.changes.values()}:
        path = checkout.own(file)
        path.write_text("# Moved.\n" * 3 + path.read_text().replace("\n\n", "\n\n\n"))


def judge(folder, base, is_fault, seed, steps):
    """In a process of its own, as each can load only one release."""
    settings = Settings(target=str(folder), base=base, layer="scheduler", steps=steps, seed=seed)
    plan = plan_of(settings, Run())

    def should_stop(report):
        causes = (finding.failure.cause for finding in report.findings)
        return is_fault and any(not cause.endswith(OLD_CAUSES) for cause in causes)

    report = plan.carry_out(should_stop=should_stop)
    excuse_old_findings(plan, report)
    if not report.findings and report.statistics.steps < steps:  # It stopped at an old one.
        excuse_old_findings(plan, report := plan.carry_out())
    new = [f"{title(f.failure)} ({lines(f)} lines)" for f in report.findings]
    said = report.error or "; ".join(new) or f"{len(report.also_in_base)} old findings"
    return report.exit_status, report.statistics.steps, said


def lines(finding):
    """A run of `step`s counts as one."""
    return len(list(groupby(finding.failure.trace.steps)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("names", nargs="*", default=["planted", "put-back", "correct"])
    parser.add_argument("--seed", type=int, action="append")
    parser.add_argument("--steps", type=int)
    arguments, wrong = parser.parse_args(), 0
    engine = ENGINES[arguments.engine]
    for name in (each for given in arguments.names for each in engine.groups.get(given, [given])):
        is_fault = name not in engine.groups["correct"]
        with tempfile.TemporaryDirectory() as folder:
            change(Path(folder), engine, name)
            for seed in arguments.seed or [1]:
                work = folder, engine.base, is_fault, seed, arguments.steps or engine.steps
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    status, steps, said = pool.submit(judge, *work).result()
                wrong += status != is_fault
                verdict = "right" if status == is_fault else "WRONG"
                print(f"{verdict} {name}, seed {seed}: exit {status}, {steps:,} steps: {said}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
