"""Options and Hypothesis profiles for the whole suite."""

import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.database import DirectoryBasedExampleDatabase

# Spelled out because under CI=true Hypothesis turns deterministic and drops its database, so that
# every CI run would try the same sequences.
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=False,
    database=DirectoryBasedExampleDatabase(".hypothesis/examples"),
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("deep", settings.get_profile("quick"), max_examples=500)
settings.load_profile("quick")

# The tensors are tiny, and each xdist worker has a core of its own.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="cpu predicts syncs on an emulated device; cuda needs a GPU",
    )
    parser.addoption(
        "--rehearse",
        action="store_true",
        help="give kvpool's own tests an emulated GPU, as ci/nightly --rehearse does",
    )


def pytest_configure(config):
    if config.getoption("--device") == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError("--device cuda needs a GPU, and torch finds none")


def pytest_itemcollected(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"freetoken", "sglang", "vllm"} and not marks & {"browser", "slow"}:
        item.add_marker("engines")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "cpu":
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]


def pytest_terminal_summary(terminalreporter, config):
    """xdist does not count what its workers deselect, and no test may be left out silently."""
    expression = config.getoption("markexpr")
    marks = "engines", "browser", "slow"
    left_out = [f"-m {name}" for name in marks if f"not {name}" in expression]
    left_out += ["--device cuda"] if config.getoption("--device") == "cpu" else []
    if left_out:
        terminalreporter.write_line(f"Not run: the tests that take {', '.join(left_out)}")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")
