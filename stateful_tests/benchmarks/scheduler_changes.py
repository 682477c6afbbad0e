"""What `--layer scheduler --base RELEASE` says of changes to a copy of that release.

    ci/env python stateful_tests/benchmarks/scheduler_changes.py sglang|vllm [NAME | GROUP]...

The groups are `planted` and `put-back`, which must be red, and `correct`, which must be green.
SGLang also has one for each part of its features, such as `mamba`, which runs with
`--feature mamba,any`, and `features` for all of those. The search for a fault stops at its first
finding that the release itself does not have. Exits 1 if any verdict is wrong.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections import ChainMap
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import faulty_sglang_copies
import faulty_sglang_scheduler as sglang
import faulty_sglang_states
import faulty_vllm as vllm
from checkout import Checkout
from kvcheck.drivers.run import Run
from kvcheck.output.text import title
from kvcheck.search.base.verdict import excuse_old_findings
from kvcheck.settings.declaration import FeatureList, Settings
from kvcheck.settings.planning import plan_of

MOVED = "lines-moved"
# The causes of what the unchanged releases have.
OLD_CAUSES = "tight for it", "end of the context", "freed in _preempt_request"
PARTS = {}
for module in (faulty_sglang_states, faulty_sglang_copies):
    for part, changes in module.PLANTED.items():
        PARTS.setdefault(part.replace("put-back", "features-put-back"), {}).update(changes)
FEATURE_OF = {name: part for part, changes in PARTS.items() for name in changes}
FEATURE_OF |= dict.fromkeys(PARTS["streams"], "host,overlap") | {
    "refused-turn-frees-session-state": "streaming,mamba",
    "refused-match-keeps-state-slot": "mamba",
    "offload-keeps-tree-lock": "transfer",
    "preallocation-blocks-on-lengths": "transfer",
    "row-reused-under-forward": "overlap",
}


class Engine(NamedTuple):
    base: str
    steps: int
    planted: dict
    put_back: dict
    policies: dict
    parts: dict

    @property
    def changes(self):
        return self.planted | self.put_back | self.policies | ChainMap(*self.parts.values())

    @property
    def groups(self):
        correct = [MOVED, *self.policies]
        groups = {"planted": self.planted, "put-back": self.put_back, "correct": correct}
        return groups | self.parts | {"features": [n for part in self.parts.values() for n in part]}


ENGINES = {
    "sglang": Engine(
        "sglang==1.0.1", 30_000, sglang.PLANTED, sglang.PUT_BACK, sglang.POLICIES, PARTS
    ),
    "vllm": Engine("vllm==0.36.0", 100_000, vllm.PLANTED, {}, vllm.POLICIES, {}),
}


def change(folder, engine, name):
    checkout = Checkout(folder, engine.base)
    if name != MOVED:
        checkout.apply(engine.changes[name])
        return
    for file in {each.file for each in engine.changes.values()}:
        path = checkout.own(file)
        path.write_text("# Moved.\n" * 3 + path.read_text().replace("\n\n", "\n\n\n"))


def judge(folder, base, features, is_fault, seed, steps):
    """In a process of its own, as each can load only one release."""
    settings = Settings(target=str(folder), base=base, layer="scheduler", steps=steps, seed=seed)
    settings = replace(settings, feature=FeatureList(features))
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
                features = f"{FEATURE_OF[name]},any" if name in FEATURE_OF else "any"
                steps = arguments.steps or engine.steps * (2 if name in FEATURE_OF else 1)
                work = folder, engine.base, features, is_fault, seed, steps
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    status, steps, said = pool.submit(judge, *work).result()
                wrong += status != is_fault
                verdict = "right" if status == is_fault else "WRONG"
                print(f"{verdict} {name}, seed {seed}: exit {status}, {steps:,} steps: {said}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
