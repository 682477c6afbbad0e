"""kvpool in lockstep with the oracle. A machine is one pytest item, so there is one for each
configuration and `-n auto` can share them out."""

from pathlib import Path

import pytest

from kvcheck.bench import Bench
from kvcheck.configuration import Selection
from kvcheck.drivers.as_test import check_as_test
from kvcheck.drivers.replay import Replay, replay
from kvcheck.targets import load_target
from kvcheck.trace import Trace, read_trace

_LISTING = Bench(load_target("builtin", "cpu"))
_DEBUG_MODE = Selection("allocator", None, (1, 3), (("contracts", "off"), ("debug", "true")))
CONFIGURATIONS = _LISTING.configurations(Selection()) + _LISTING.configurations(_DEBUG_MODE)
TRACES = sorted(Path(__file__).with_name("traces").glob("*.trace"))


@pytest.fixture
def bench(device):
    return Bench(load_target("builtin", device))


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)
def test_machine(bench, configuration, pytestconfig):
    check_as_test(bench, configuration, pytestconfig.rootpath / "kvcheck-out")
    assert bench.journal.step_count > 100


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
def test_pinned_trace(bench, path):
    trace = read_trace(path).trace
    setup, _ = bench.adopt(trace.setup)
    assert replay(bench, Trace(setup, trace.steps)) == Replay([], None)
    assert bench.journal.step_count == len(trace.steps)
