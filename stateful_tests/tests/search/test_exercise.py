"""Exit status 0 means that each layer was exercised, by an amount that no clock decides."""

import json
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from blocks_adapter import Blocks, ManagerAdapter, PoolAdapter
from kvcheck.drivers import budget
from kvcheck.drivers.budget import Budget, Shares
from kvcheck.model.configuration import Configuration
from kvcheck.targets import load_target
from kvoracle import Variant

FAULTY = "run faulty_engines:build --page-size 1 --steps 300 --seed 1 -o"
BLOCKS = "run blocks_adapter:Blocks --steps 600 --seed 1"


@pytest.fixture(autouse=True)
def _fresh_targets(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    load_target.cache_clear()


def test_an_allocator_that_refuses_everything_is_not_checked(command):
    status, output = command(
        FAULTY, "fault=RefusesAll", "--json=r.json", "--junit=j.xml", "--html=p.html"
    )
    assert status == 2
    assert "the allocator layer was not exercised: no alloc was granted" in output
    assert list(json.loads(Path("r.json").read_text())["not_exercised"]) == ["allocator"]
    assert ElementTree.parse("j.xml").find("testsuite").get("errors") == "1"
    assert "was not exercised" in Path("p.html").read_text()


@pytest.mark.parametrize("jobs", ["1", "2"])
@pytest.mark.parametrize(
    ("adapter", "method", "refusal", "layer"),
    [(PoolAdapter, "alloc", None, "allocator"), (ManagerAdapter, "prefill", False, "cache")],
)
def test_only_the_layer_that_refuses_is_named(
    adapter, method, refusal, layer, jobs, command, monkeypatch
):
    monkeypatch.setattr(adapter, method, lambda self, demand: refusal)
    status, output = command(BLOCKS, "-n", jobs)
    assert (status, output.count("was not exercised")) == (2, 1)
    assert f"the {layer} layer was not exercised" in output


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run --seconds 0.0001", "the cache layer was not exercised: it got no step"),
        ("run --steps 1 --layer allocator", "the allocator layer was not exercised: nothing was"),
        (
            "soak --variant hybrid --page-size 64 --pages 1024 --steps 60 --seed 1",
            "the cache layer was not exercised: it got no step",
        ),
    ],
)
def test_a_budget_that_misses_a_layer_is_not_a_pass(command, words, complaint):
    status, output = command(words)
    assert (status, complaint in output) == (2, True), output


def test_a_baseline_cannot_accept_that_nothing_works(command):
    for flags in (["--update-baseline"], []):
        status, output = command(FAULTY, "fault=AllocRaises", *flags)
        assert (status, "no alloc was granted" in output) == (2, True)
        assert "crash.exception" in Path("kvcheck-baseline.toml").read_text()


@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "from blocks_adapter import Blocks\nclass Mine(Blocks):\n  def __init__(self): exit()",
    ],
)
def test_a_target_that_exits_as_it_loads_is_not_a_pass(command, source, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("quitter.py").write_text(source)
    status, output = command("run quitter:Mine")
    sys.modules.pop("quitter", None)
    assert (status, "cannot load quitter:Mine: it exits" in output) == (2, True)


@pytest.mark.parametrize("layer", ["allocator", "cache"])
def test_an_engine_that_forgets_its_return_is_at_fault(command, layer, monkeypatch):
    monkeypatch.setattr(Blocks, layer, lambda self, spec: None)
    status, output = command(BLOCKS)
    assert status == 2
    assert f"a fault of the adapter: Blocks.{layer}() returns None for every" in output


@pytest.mark.parametrize("words", ["run", "run -n 2", "soak"])
def test_with_no_budget_the_work_is_fixed_whatever_the_clock_says(command, words, monkeypatch):
    monkeypatch.setattr(budget, "STEPS_PER_WEIGHT", 20 if words == "soak" else 80)
    clock = iter(range(0, 10**12, 3600))
    monkeypatch.setattr("kvcheck.search.loop.time.monotonic", lambda: next(clock))
    monkeypatch.setattr("kvcheck.search.worker._START_UP_SECONDS", 1e12)
    flags = (
        "--page-size 1 --seed 1 --hang-seconds 1e12 --json r.json -o contracts=off -o backend=torch"
    )
    assert command(f"{words} {flags}")[0] == 0
    steps = Counter()
    for part in json.loads(Path("r.json").read_text())["configurations"]:
        steps[part["layer"], part["variant"]] += part["steps"]
    due = {"hybrid": 320, "single": 80, "pure-swa": 240}
    assert steps == {(layer, v): n for layer in ("allocator", "cache") for v, n in due.items()}


def test_each_core_gets_the_whole_amount():
    def cache(**options):
        return Configuration("cache", Variant.SINGLE, 1, tuple(options.items()))

    python, rust, coreless = cache(core="python"), cache(core="rust"), cache(cache="chunk")
    shares = Shares({python: 1.0, rust: 1.0, coreless: 4.0}, Budget(work=1), seed=0)
    assert shares.steps_left == {python: 1200, coreless: 300, rust: 1500}
