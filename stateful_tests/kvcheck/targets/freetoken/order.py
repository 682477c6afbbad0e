"""The order in which FreeToken's scheduler acts. One turn of its loop is:

1. Abort requests. Under overlap, one whose step is in flight is only marked, and left out of 2.
2. Launch one batch: any unfinished prompt with all that were just admitted, or else a decode of
   every running request. One that has used up its output is left out too.
3. Take a batch's results in order: this one's, or under overlap those of the one before. Only here
   does a request finish, and one that has just completed its prompt is otherwise checkpointed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Result:
    """One request's share of a batch, until the scheduler has taken it."""

    name: str
    phase: str  # "chunk", "prefill" for a prompt's last chunk, or "decode".
    request: Any
    token: Any  # What the model sampled, as a host tensor of one element.
    left_out: bool = False  # Of the next batch, so it must be ending.

    @property
    def needs_command(self) -> bool:
        return self.left_out or self.phase == "prefill"


class Order:
    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self.phases: dict[str, str] = {}  # Of each request's last launch, or "admitted".
        self.due: list[Result] = []  # Being taken now.
        self.in_flight: list[Result] = []

    def why_not(self, command: str, names: Sequence[str]) -> str | None:
        admitted = self._in("admitted")
        if admitted and command not in ("admit", "prefill", "evict"):
            is_undone = command == "abort" and names[0] in admitted
            return None if is_undone else "what FreeToken admits, it prefills at once"
        if names and (result := self.due_result(command, names[0])):
            return self._why_not_take(command, result)
        if reason := self._why_not_pass(self.due):
            return reason
        if command == "checkpoint":
            return "FreeToken checkpoints once, when it takes the result of a prompt's last chunk"
        if command in ("prefill", "decode"):
            return self._why_not_launch(command, names)
        if command in ("finish", "abort") and (result := find(self.in_flight, names[0])):
            # A turn with nothing to launch, since all that is in flight is ending.
            first = next(result for result in self.in_flight if result.name in self.phases)
            if self._why_not_launch("decode", ()) or result is not first:
                return "under overlap, FreeToken launches the next batch first"
            return self._why_not_take(command, result)
        return "FreeToken finishes a request only on a result" if command == "finish" else None

    def due_result(self, command: str, name: str) -> Result | None:
        """The result on which the scheduler would now carry out that command, if any."""
        is_marked = command == "abort" and self._overlap and not find(self.in_flight, name)
        return find(self.due, name) if is_marked or command in ("checkpoint", "finish") else None

    def launch(self, command: str, batch: list[Result]) -> None:
        """Every due result has been taken."""
        left_out = self._left_out(command, [result.name for result in batch])
        for result in self.in_flight:
            result.left_out = result.name in left_out
        self.due, self.in_flight = (self.in_flight, batch) if self._overlap else (batch, [])
        self.phases.update({result.name: result.phase for result in batch})

    def _why_not_take(self, command: str, result: Result) -> str | None:
        if result.phase == "chunk" and command != "abort":
            return "FreeToken caches nothing between chunks"
        if command == "checkpoint" and (result.phase != "prefill" or result.left_out):
            return f"FreeToken has no checkpoint of {result.name} to make"
        is_due = find(self.due, result.name) is result
        return self._why_not_pass(self.before(result)) if is_due else None

    def before(self, result: Result) -> list[Result]:
        return self.due[: [due.name for due in self.due].index(result.name)]

    def _why_not_pass(self, results: list[Result]) -> str | None:
        for result in results:
            if result.needs_command and result.name in self.phases:
                what = "ends" if result.left_out else "checkpoints or finishes"
                return f"FreeToken first {what} {result.name}"
        return None

    def _why_not_launch(self, command: str, names: Sequence[str]) -> str | None:
        for name in self._left_out(command, names):
            if not find(self.in_flight, name):
                return f"FreeToken does not {command} and leave {name} out"
        return None

    def _left_out(self, command: str, names: Sequence[str]) -> list[str]:
        expected = self._in("admitted", "chunk") if command == "prefill" else self.phases
        return [name for name in expected if name not in names]

    def _in(self, *phases: str) -> list[str]:
        return [name for name, phase in self.phases.items() if phase in phases]


def find(results: list[Result], name: str) -> Result | None:
    return next((result for result in results if result.name == name), None)
