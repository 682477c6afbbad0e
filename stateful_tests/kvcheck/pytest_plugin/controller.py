"""Where pytest was started: saves the traces that workers send, and reports stale entries."""

from pathlib import Path
from typing import Any

import pytest

OUTCOME_KEY = pytest.StashKey[dict[str, Any]]()
OUTCOME = "kvcheck_outcome"  # An attribute of a test's report, which xdist carries here whole.


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._notes: list[str] = []
        self._due: dict[str, None] = {}
        self._fired: set[str] = set()
        # By suite: how many lines have changed, and those that none of its tests has run.
        self._changes: dict[str, tuple[int, set[str]]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (outcome := getattr(report, OUTCOME, None)):
            return
        from kvcheck.errors import CheckError
        from kvcheck.model.files import write_text

        self._due |= dict.fromkeys(outcome["due"])
        self._fired.update(outcome["fired"])
        if changes := outcome["changes"]:
            suite = report.nodeid.rpartition("::")[0]
            missed = {f"{line['file']}:{line['line']}" for line in changes["missed"]}
            _, by_the_others = self._changes.get(suite, (0, missed))
            self._changes[suite] = changes["lines"], missed & by_the_others
        chosen = self._config.getoption("kvcheck_out")
        root = self._config.invocation_params.dir if chosen else self._config.rootpath
        for name, text in outcome["traces"].items():
            try:
                write_text(root / (chosen or outcome["out"]) / Path(name).name, text)
            except CheckError as error:
                self._notes.append(str(error))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        stale = [line for line in self._due if line not in self._fired]
        lines = [*self._notes, *stale]
        for suite, (count, missed) in self._changes.items():
            lines += [f"Did not run: {line}" for line in sorted(missed)]
            lines.append(f"{suite}: {count - len(missed):,} of {count:,} changed lines ran")
        if lines:
            terminalreporter.section("kvcheck")
            for line in lines:
                terminalreporter.write_line(line)
