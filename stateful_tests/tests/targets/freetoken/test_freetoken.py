"""Each FreeToken release against what docs/findings.md says of it, and the adapter's own parts."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from command_line import ENVIRONMENT, ROOT, kvcheck, output_of
from kvcheck.errors import CheckError
from kvcheck.model.configuration import Configuration
from kvcheck.protocol import Engine
from kvcheck.sync.versions import ASSIGNS_ON_DEVICE, INSTALLED
from kvcheck.targets import engine_of
from kvcheck.targets.adapted import Adapted
from kvcheck.targets.freetoken import PROJECT as FREETOKEN
from kvcheck.targets.freetoken.order import Order, Result
from kvcheck.targets.freetoken.server import common_length
from kvcheck.targets.loading.source import locate
from kvcheck.targets.sglang import PROJECT as SGLANG
from kvoracle import Variant

RELEASES = ["0.1.2", "0.1.3", "0.2.0", "0.2.1"]
LATEST = f"freetoken=={RELEASES[-1]}"
TESTS = ROOT / "stateful_tests"
TRACES = sorted(TESTS.glob("traces/freetoken-*.trace"))
real, slow = pytest.mark.freetoken, pytest.mark.slow


def serious(report):
    findings = [f for f in report["findings"] if f["category"] not in ("sync", "waste")]
    return {(f["layer"], f["variant"], f["property"]) for f in findings}


def test_the_adapter_needs_only_the_protocol_and_a_way_to_load_the_engine():
    imported = set()
    for path in TESTS.glob("kvcheck/targets/freetoken/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add("kvcheck." * bool(node.level) + (node.module or ""))
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    ours = {name for name in imported if name.startswith(("kvcheck", "kvoracle", "kvpool"))}
    outside = {
        name
        for name in ours
        if not name.startswith(("kvcheck.targets.freetoken", "kvcheck.targets.loading."))
    }
    registering = {"kvcheck.targets.adapted", "kvcheck.targets.registration"}
    assert outside == {"kvcheck.protocol", "kvcheck.sync", *registering}


def test_the_stand_in_compares_keys_and_refuses_what_the_helper_would():
    key = torch.tensor([1, 2, 3], dtype=torch.int32)
    assert [common_length(key, other) for other in (key, key[:2], key[1:], key[:0])] == [3, 2, 0, 0]
    assert common_length(key, torch.tensor([1, 2, 4, 3], dtype=torch.int32)) == 2
    for other in (key.long(), key[::2], key[None]):
        with pytest.raises(TypeError):
            common_length(key, other)


def test_an_engine_names_itself_and_weighs_its_configurations():
    class Weighed(Engine):
        def allocator(self, spec):
            return None

        def weight(self, layer, spec):
            return 1 / spec.page_size

    assert Adapted("typed", "cpu", Weighed()).engine_name == "typed"
    Weighed.name = "given"
    target = Adapted("typed", "cpu", Weighed())
    assert target.engine_name == "given"
    assert target.step_cost(Configuration("allocator", Variant.SINGLE, 4)) == 4
    with pytest.raises(CheckError, match=r"weight\(\) gave 0.0625, not a number from 0.1 to 1"):
        target.step_cost(Configuration("allocator", Variant.SINGLE, 16))


def order_after(overlap, *batches):
    """Each batch is a phase and the names of its requests. What was due before it is taken."""
    order = Order(overlap)
    for phase, names in map(str.split, batches):
        command = "decode" if phase == "decode" else "prefill"
        order.launch(command, [Result(name, phase, None, None) for name in names])
    return order


@pytest.mark.parametrize(
    ("overlap", "batches", "allowed"),
    [
        (False, ["prefill ab"], "checkpoint a, finish a"),
        (False, ["chunk a"], "abort a, admit c"),
        (False, ["decode ab"], "finish a, finish b, abort a, abort b, decode ab, admit c"),
        (True, ["prefill ab"], "finish a, abort a, decode ab, decode a, admit c"),
        (True, ["prefill ab", "decode ab"], "checkpoint a, finish a"),
        (True, ["prefill ab", "decode b"], "finish a, abort a"),
        (True, ["decode b", "prefill a"], "finish b, abort b, decode ab, admit c"),
    ],
)
def test_the_schedulers_order(overlap, batches, allowed):
    order = order_after(overlap, *batches)
    commands = [f"{verb} {name}" for verb in ("checkpoint", "finish", "abort") for name in "ab"]
    commands = [command for command in commands if command[-1] in order.phases]
    commands += ["decode ab", "decode a"] * ("b" in order.phases) + ["admit c"]
    legal = [c for c in commands if order.why_not(c.split()[0], list(c.split()[1])) is None]
    assert ", ".join(legal) == allowed


def test_a_path_says_whose_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("KVCHECK_CACHE_DIR", str(tmp_path / "cache"))
    with zipfile.ZipFile(wheel := tmp_path / "renamed.whl", "w") as archive:
        archive.writestr("freetoken/__init__.py", "")
        archive.writestr("freetoken/version.py", '__version__ = "3.1"')
        archive.writestr("freetoken/kvcache/__init__.py", "")
    shutil.unpack_archive(wheel, tmp_path / "checkout/python", "zip")
    for path in (wheel, tmp_path / "checkout", tmp_path / "checkout/python/freetoken"):
        assert engine_of(str(path)).project is FREETOKEN
        assert locate(FREETOKEN, str(path)).version == "3.1"
    assert engine_of(str(tmp_path)).project is SGLANG
    (empty := tmp_path / "FreeToken").mkdir()
    with pytest.raises(CheckError, match="is not FreeToken: it has no freetoken package"):
        locate(engine_of(str(empty)).project, str(empty))


@real
def test_the_pinned_traces_show_in_the_latest_release():
    assert len(TRACES) == 4
    assert output_of("support/replay_many.py", LATEST, *TRACES) == [path.stem for path in TRACES]


@real
@slow
@pytest.mark.parametrize("release", RELEASES[:-1])
def test_the_pinned_traces_show_in_earlier_releases(release):
    shown = output_of("support/replay_many.py", f"freetoken=={release}", *TRACES)
    assert shown == [path.stem for path in TRACES]


@real
def test_freetokens_own_loop_shows_every_finding():
    lines = output_of("direct/freetoken_checkpoint.py", LATEST)
    for line in lines[:2]:
        assert "300 pages free while in use, then 300 free twice; idle check: SWA-slot leak" in line
    assert lines[2].endswith("0 pages free while in use, then 0 free twice; idle check: passes")
    assert lines[3].endswith(" 0 of 301 tokens are reused")
    assigning = ", index_put in free_swa" if INSTALLED < ASSIGNS_ON_DEVICE else ""
    assert lines[4] == f"waits: index in free_swa{assigning}"
    assert "300 free twice; idle check: SWA-slot leak" in lines[5]
    assert lines[6].endswith(": item in check_integrity")


@real
@slow
def test_concurrent_load_fails_as_reported_and_only_through_that_checkpoint():
    concurrent, *controls = output_of("direct/freetoken_load.py", "freetoken==0.1.2")
    twice, free, tree, capacity = map(int, re.findall(r"\d+", concurrent)[1:])
    assert "SWA-slot leak/double-free" in concurrent
    assert twice > 0
    assert free + tree < capacity
    assert [line.partition(": ")[2] for line in controls] == 2 * [
        "up to 0 pages free twice; idle check: passes"
    ]


@real
@slow
def test_the_generator_reaches_the_checkpoint_fault():
    """Without the command line, whose shrinking takes far longer than the search."""
    script = f"""
import random
from kvcheck.targets.loaded import LoadedTarget
from kvcheck.model.configuration import Selection
from kvcheck.drivers.sequence import RandomSequence
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.targets import load_target
from kvoracle import Variant

loaded, chance = LoadedTarget(load_target({LATEST!r}, "cpu")), random.Random(1)
options = ("cache", "radix"), ("loop", "normal")
(configuration,) = loaded.configurations(Selection("cache", Variant.HYBRID, (1,), options))
for _ in range(400):
    sequence = RandomSequence(loaded, configuration, SeededChoices(chance.getrandbits(32)))
    for _ in range(50):
        for failure in sequence.step():
            if failure.ends_sequence:
                raise SystemExit(f"{{loaded.target.engine_name}}: {{failure.operation}}")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.stderr.splitlines()[-1:] == ["freetoken: checkpoint"], done.stderr


@real
def test_planted_faults_are_caught(tmp_path):
    arguments = "--variant single --page-size 1 -o cache=radix -o loop=overlap --steps 400 --seed 1"
    done = kvcheck(tmp_path, "run", "faulty_freetoken:Planted", *arguments.split())
    assert done.returncode == 1, done.stderr
    starved = {("scheduler", "single", "stall.waiting")}  # Where locked pages fill the pool first.
    assert serious(done.report) - starved == {
        ("allocator", "single", "page.leaked"),
        ("cache", "single", "lock.leaked"),
        ("scheduler", "single", "lock.leaked"),
    }


@real
def test_no_configuration_raises_a_false_alarm(tmp_path):
    arguments = "--page-size 1 --steps 400 --seed 1"
    done = kvcheck(tmp_path, "run", "faulty_freetoken:Mended", *arguments.split())
    assert done.report, done.stderr
    assert not serious(done.report)
    assert len(done.report["configurations"]) == 14
    assert all(configuration["steps"] for configuration in done.report["configurations"])
    assert "transformers" in done.report["target_details"]["stubs"]


@real
@slow
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("scheduler/scheduler.py", "_prepare_batch", "_other", "has no Scheduler._prepare_batch"),
        ("kvcache/radix_cache.py", "fast_compare_key", "other", "kernel.other, which is stubbed"),
    ],
)
def test_a_checkout_that_differs_is_an_error_and_no_finding(tmp_path, file, old, new, message):
    package = tmp_path / "python/freetoken"
    ignored = shutil.ignore_patterns("*.so", "csrc", "__pycache__")
    shutil.copytree(locate(FREETOKEN, LATEST).package, package, ignore=ignored)
    (package / file).write_text((package / file).read_text().replace(old, new))
    done = kvcheck(tmp_path, "replay", TRACES[0], tmp_path)
    assert done.returncode == 2
    assert message in " ".join(done.stderr.split())
    assert not list(package.rglob("__pycache__"))
