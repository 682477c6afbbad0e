"""What a watch reports, and whose line it blames."""

import sys
from dataclasses import dataclass
from types import FrameType

from packaging.version import Version

# The standard modules here sit between a caller and torch without being the cause of anything.
_RELAYS = ("torch.", "kvcheck.sync.", "warnings.", "_py_warnings.", "contextlib.", "copy.")


@dataclass(frozen=True, slots=True)
class Sync:
    """One host wait or, if `unknown`, one device operation that may be a wait."""

    operation: str
    file: str
    line: int
    function: str
    unknown: bool = False
    until: Version | None = None  # The first release of torch in which it does not wait.

    def __str__(self) -> str:
        verdict = "has no sync rule and may wait" if self.unknown else "waits for the device"
        return f"{self.operation} {verdict} at {self.file}:{self.line} in {self.function}"


def sync_at_caller(operation: str, *, unknown: bool = False, until: Version | None = None) -> Sync:
    frame = sys._getframe()
    while frame.f_back is not None and is_relay(frame):
        frame = frame.f_back
    code = frame.f_code
    return Sync(operation, code.co_filename, frame.f_lineno, code.co_name, unknown, until)


def is_relay(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(_RELAYS)
