"""kvpool in lockstep with the oracle. A machine is one pytest item, so there is one for each
configuration and `-n auto` can share them out."""

import os
from pathlib import Path

import hypothesis
import pytest

from kvcheck.layers.trace_format import read_trace
from kvcheck.model.configuration import Selection
from kvcheck.model.trace import Trace
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from machine_test import check_as_test

_DEBUG_MODE = Selection("allocator", None, (1, 3), (("contracts", "off"), ("debug", "true")))
TRACES = sorted(Path(__file__).with_name("traces").glob("*.trace"))


def is_interpreted(loaded, configuration):
    return loaded.target.device == "cpu" and ("backend", "triton") in configuration.options


def pytest_generate_tests(metafunc):
    """By the device, since on a GPU the kernels run at both layers and every page size."""
    if "configuration" in metafunc.fixturenames:
        listing = LoadedTarget(load_target("builtin", metafunc.config.getoption("--device")))
        every = listing.configurations(Selection()) + listing.configurations(_DEBUG_MODE)
        # An interpreted step is slow, so there the hybrid stands for the other variants.
        every = [c for c in every if c.variant == "hybrid" or not is_interpreted(listing, c)]
        metafunc.parametrize("configuration", every, ids=str)


@pytest.fixture
def loaded(device):
    return LoadedTarget(load_target("builtin", device))


def test_machine(loaded, configuration, pytestconfig):
    out = Path(os.environ.get("KVCHECK_OUT") or pytestconfig.rootpath / "kvcheck-out")
    examples = hypothesis.settings().max_examples
    if is_interpreted(loaded, configuration) or ("backend", "numpy") in configuration.options:
        examples //= 3
    # An example may be of any length, so it goes on until it has really made so many calls.
    step_count = 12 * examples
    for _ in range(100):
        if loaded.journal.step_count < step_count:
            check_as_test(loaded, configuration, out, max_examples=examples // 4 + 1)
    assert loaded.journal.step_count >= step_count


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
def test_pinned_trace(loaded, path):
    trace = read_trace(path).trace
    setup, _ = loaded.adopt(trace.setup)
    outcome = loaded.replay(Trace(setup, trace.steps))
    assert (outcome.failures, outcome.divergence) == ([], None)
    assert loaded.journal.step_count == len(trace.steps)
