"""The pytest plugin. Every pytest run loads it, so it imports nothing more until it is used."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from kvcheck.pytest_plugin.controller import OUTCOME, OUTCOME_KEY, Controller
from kvcheck.pytest_plugin.declaration import Suite

if TYPE_CHECKING:
    from kvcheck.pytest_plugin.no_syncs import NoSyncs

_NO_SYNCS = pytest.StashKey["NoSyncs"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kvcheck").addoption
    add("--kvcheck-seconds", type=float, metavar="S", help="of search, for a whole suite")
    add("--kvcheck-steps", type=int, metavar="N", help="or steps, with which a seed repeats")
    add("--kvcheck-seed", type=int, metavar="N", help="random unless given")
    add("--kvcheck-device", choices=["cpu", "cuda"], help="cpu emulates a GPU")
    add("--kvcheck-base", metavar="TARGET", help="the code before the change")
    add("--kvcheck-out", metavar="DIR", help="for traces")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kvcheck: a part of a kvcheck.suite")
    if not hasattr(config, "workerinput"):  # Under xdist, only the controller.
        config.pluginmanager.register(Controller(config))


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> Any:
    if type(obj) is not Suite:
        return None
    from kvcheck.pytest_plugin.items import SuiteCollector

    return SuiteCollector.from_parent(collector, name=name, suite=obj)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
    report = yield
    if call.when == "call" and OUTCOME_KEY in item.stash:
        setattr(report, OUTCOME, item.stash[OUTCOME_KEY])
    return report


@pytest.fixture
def no_syncs(request: pytest.FixtureRequest) -> Iterator["NoSyncs"]:
    """Fails the test if the host waits for the GPU: anywhere, or only in `with no_syncs:`."""
    from kvcheck.pytest_plugin.no_syncs import NoSyncs

    guard = request.node.stash[_NO_SYNCS] = NoSyncs(request.config.getoption("kvcheck_device"))
    with guard.watch:
        yield guard


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Here and not in the fixture, so that a wait fails the test, and set-up may wait."""
    if (guard := item.stash.get(_NO_SYNCS, None)) is None:
        return (yield)
    with guard.whole_test():
        return (yield)
