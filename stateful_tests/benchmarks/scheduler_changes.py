"""What `--layer scheduler --base sglang==1.0.1` says of changes to a copy of that release.

    ci/env python stateful_tests/benchmarks/scheduler_changes.py [--seed N]... [NAME | GROUP]...

The groups are `planted` and `put-back`, which must be red, and `correct`, which must be green. The
search for a fault stops at its first finding of a kind that the release itself does not have, and
the base then judges that. Exits 1 if any verdict is wrong.
"""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from checkout import Checkout
from faulty_sglang_scheduler import PLANTED, POLICIES, PUT_BACK
from kvcheck.drivers.run import Run
from kvcheck.output.text import title
from kvcheck.search.base.verdict import excuse_old_findings
from kvcheck.settings.declaration import Settings
from kvcheck.settings.planning import plan_of

BASE = "sglang==1.0.1"
MOVED = "lines-moved"
CHANGES = PLANTED | PUT_BACK | POLICIES
GROUPS = {"planted": [*PLANTED], "put-back": [*PUT_BACK], "correct": [MOVED, *POLICIES]}


def change(folder, name):
    shutil.rmtree(folder / "sglang", ignore_errors=True)
    checkout = Checkout(folder, BASE)
    if name == MOVED:
        for file in {each.file for each in CHANGES.values()}:
            path = checkout.own(file)
            path.write_text("# Moved.\n" * 3 + path.read_text().replace("\n\n", "\n\n\n"))
        return
    for old, new in CHANGES[name].edits:
        checkout.edit(CHANGES[name].file, old, new)


def judge(folder, is_fault, seed, steps):
    """In a process of its own, as each can load only one SGLang."""
    settings = Settings(target=str(folder), base=BASE, layer="scheduler", steps=steps, seed=seed)
    plan = plan_of(settings, Run())

    def should_stop(report):
        return is_fault and any("tight for it" not in f.failure.cause for f in report.findings)

    report = plan.carry_out(should_stop=should_stop)
    excuse_old_findings(plan, report)
    new = [f"{title(f.failure)} ({lines(f)} lines)" for f in report.findings]
    said = report.error or "; ".join(new) or f"{len(report.also_in_base)} old findings"
    return report.exit_status, report.statistics.steps, said


def lines(finding):
    """A run of `step`s counts as one."""
    return len(list(groupby(finding.failure.trace.steps)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(GROUPS))
    parser.add_argument("--seed", type=int, action="append")
    parser.add_argument("--steps", type=int, default=30_000)
    arguments, wrong = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        for name in (each for given in arguments.names for each in GROUPS.get(given, [given])):
            change(Path(folder), name)
            is_fault = name not in GROUPS["correct"]
            for seed in arguments.seed or [1]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    job = pool.submit(judge, folder, is_fault, seed, arguments.steps)
                    status, steps, said = job.result()
                wrong += status != is_fault
                verdict = "right" if status == is_fault else "WRONG"
                print(f"{verdict} {name}, seed {seed}: exit {status}, {steps:,} steps: {said}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
