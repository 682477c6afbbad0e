"""The seeded driver: long histories, large pools, and the situations that generation reaches."""

from functools import partial

import pytest

from command_line import kvcheck
from faulty_engines import LeaksPeers
from kvcheck.drivers.budget import Budget
from kvcheck.drivers.sequence import RandomSequence
from kvcheck.drivers.soak import Soak
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.model.configuration import Configuration, Selection
from kvcheck.search.plan import Plan
from kvcheck.search.worker import TargetSpec
from kvcheck.selftest.planting import Edit, fault, plant
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import Variant
from kvpool import HybridAllocator
from machine_test import reduce


def test_a_seed_repeats_and_the_report_owns_up_to_sampling(tmp_path):
    arguments = "soak", "--steps", 2000, "--seed", 3
    first, second = kvcheck(tmp_path, *arguments), kvcheck(tmp_path, *arguments, cold=True)
    assert first.returncode == 0, first.stdout + first.stderr
    assert first.report | {"seconds": 0} == second.report | {"seconds": 0}
    assert 0 < first.report["watched_steps"] < first.report["steps"] == 2000
    assert "The sync watch was on for" in first.stdout


@pytest.mark.parametrize(
    ("layer", "steps"), [("allocator", 5000), pytest.param("cache", 30_000, marks=pytest.mark.slow)]
)
def test_every_situation_is_reached(layer, steps, tmp_path):
    done = kvcheck(tmp_path, "soak", "--layer", layer, "--steps", steps, "--seed", 1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(done.report["situations"]) >= 15
    assert [name for name, times in done.report["situations"].items() if not times] == []


@pytest.mark.parametrize(
    "geometry",
    [
        "--layer allocator --page-size 64 --pages 16384",
        "--layer cache --page-size 256 --pages 4096 --window 4096",
    ],
)
def test_a_million_slots(geometry, tmp_path, device):
    arguments = (
        f"soak --variant hybrid --depth 40 --steps 200 --seed 1 --device {device} {geometry}"
    )
    done = kvcheck(tmp_path, *arguments.split())
    assert (done.returncode, done.report["steps"]) == (0, 200), done.stdout + done.stderr


def test_a_crash_outside_the_watch_is_still_a_finding():
    """The first task is watched and has page size 1, so this fault waits for the second."""
    exits = "self.page_size == 1 or __import__('os')._exit(9)\nself._ledger.open_group()"
    dies = fault(
        "dies", "", [], Edit("base:Allocator.free_group_begin", "self._ledger.open_group()", exits)
    )
    target = TargetSpec("builtin", prepare=partial(plant, dies))
    selection = Selection("allocator", Variant.HYBRID, (1, 2))
    report = Plan(target, Soak(), selection, Budget(steps=2000), seed=1).carry_out()
    (finding,) = report.findings
    assert (finding.failure.violation.name, len(finding.failure.trace.steps)) == ("crash.died", 1)


@pytest.mark.slow
def test_a_failure_after_100000_steps_ends_as_a_short_trace(monkeypatch):
    class WhileSound:
        """Leaves the faulty operation out, and `clear` too, which would be an easy place to cut."""

        def __contains__(self, exclusion):
            is_early = len(sequence.lockstep.steps) < 100_000
            return exclusion[0] == "clear" or (exclusion[0] == "free_segments" and is_early)

    monkeypatch.setattr(HybridAllocator, "free_segments", LeaksPeers.free_segments)
    loaded, choices = LoadedTarget(load_target("builtin", "cpu")), SeededChoices(1)
    configuration = Configuration("allocator", Variant.HYBRID, 2, (("contracts", "off"),))
    sequence = RandomSequence(loaded, configuration, choices, WhileSound(), watched=False)
    while not (failures := sequence.step()):
        if choices.one_in(200):
            sequence.reweight()
    assert len(failures[0].trace.steps) > 100_000
    steps_before = loaded.journal.step_count
    shrunk = reduce(loaded, failures[0])
    assert len(shrunk.trace.steps) == 2
    assert loaded.journal.step_count - steps_before < 20_000
