"""A suite's tests, on whichever process or machine pytest runs them."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import pytest

from kvcheck.errors import CheckError
from kvcheck.pytest_plugin import remote
from kvcheck.pytest_plugin.controller import OUTCOME_KEY
from kvcheck.pytest_plugin.declaration import Suite

R = TypeVar("R")

_FLAGS = ("seconds", "steps", "seed", "device", "base", "out")


class SuiteCollector(pytest.Collector):
    """The target runs in a process of its own, apart from whatever the other tests import."""

    def __init__(self, *, suite: Suite, **arguments: Any) -> None:
        super().__init__(**arguments)
        flags = {name: self.config.getoption(f"kvcheck_{name}") for name in _FLAGS}
        given = {name: value for name, value in flags.items() if value is not None}
        self._request = remote.Request(self.config.rootpath, dict(suite.settings), given)
        self._process: ProcessPoolExecutor | None = None
        self.config.add_cleanup(self._stop)

    def collect(self) -> Iterator[pytest.Item]:
        try:
            parts = self.ask(remote.list_parts)
        except CheckError as error:
            raise self.CollectError(f"kvcheck: {error}") from None
        for part in parts:
            name = f"{part.layer}-{part.variant}-p{part.page_size}"
            yield PartItem.from_parent(self, name=name, suite=self, part=part)

    def ask(self, job: Callable[..., R], *arguments: Any) -> R:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._process = ProcessPoolExecutor(1, context, remote.begin, (self.config.rootpath,))
        try:
            return self._process.submit(job, self._request, *arguments).result()
        except BrokenExecutor:
            self._stop()
            raise CheckError("the process that loads the target died") from None

    def _stop(self) -> None:
        if self._process is not None:
            self._process.shutdown(cancel_futures=True)
            self._process = None


class PartItem(pytest.Item):
    def __init__(self, *, suite: SuiteCollector, part: remote.Part, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.add_marker("kvcheck")
        self._suite = suite
        self._part = part

    def runtest(self) -> None:
        try:
            text, failed, self.stash[OUTCOME_KEY] = self._suite.ask(remote.search_part, self._part)
        except CheckError as error:
            text, failed = f"kvcheck could not check: {error}", True
        if failed:
            raise pytest.fail.Exception(text, pytrace=False) from None
        self.add_report_section("call", "kvcheck", text)

    def reportinfo(self) -> tuple[os.PathLike[str], int, str]:
        return Path(self.path), 0, f"{self._suite.name}::{self.name}"
