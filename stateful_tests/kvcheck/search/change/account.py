"""How many of the changed lines ran, and why each of the others did not."""

from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from kvcheck.model.statistics import Statistics
from kvcheck.search.change.files import Change
from kvoracle.subjects import SourceLine


class Why(StrEnum):
    NOT_REACHED = "not reached"
    STAND_IN = "replaced by a stand-in"
    STUBBED = "in a stubbed module"
    NATIVE = "native code"


class Account(NamedTuple):
    executed: int
    missed: dict[SourceLine, Why]

    @property
    def lines(self) -> int:
        return self.executed + len(self.missed)


def account_of(change: Change, statistics: Statistics) -> Account:
    missed, executed = {}, statistics.executed_lines
    for path, statements in change.python.items():
        for statement in statements:
            if (line := SourceLine(str(path), statement.line, statement.function)) not in executed:
                missed[line] = _why(change, line, statistics)
    for path, numbers in change.native.items():
        missed |= {SourceLine(str(path), number, ""): Why.NATIVE for number in numbers}
    return Account(len(executed), missed)


def _why(change: Change, line: SourceLine, statistics: Statistics) -> Why:
    if line in statistics.replaced_lines or line.function in statistics.details.get(
        "stand_ins", ()
    ):
        return Why.STAND_IN
    project, module = change.project, change.module_of(Path(line.file))
    is_put_off = project.defers(module) or module in project.skip_init
    has_run = module in statistics.modules_run
    return Why.STUBBED if is_put_off and not has_run else Why.NOT_REACHED
