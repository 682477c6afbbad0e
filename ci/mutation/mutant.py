"""One small change to one of kvpool's files."""

from typing import NamedTuple


class Mutant(NamedTuple):
    file: str  # Within kvpool, such as "cache/tree.py".
    function: str  # Empty at the top of a module.
    change: str  # The line as mutated, or "delete: " and the line.
    line: int
    statement: int  # The first line of the statement that runs the change, or 0 if importing does.
    source: str  # Of the whole file.

    @property
    def name(self) -> str:
        """It has no line number, so that it outlives edits elsewhere."""
        return f"{self.file}:{self.function}: {self.change}"
