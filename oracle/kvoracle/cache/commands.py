"""What a scheduler can ask of a cache, as data. A token is a number below 256."""

from dataclasses import dataclass
from typing import NamedTuple

from kvoracle.commands import BeginGroup, Command, EndGroup, Growth


class Tokens(NamedTuple):
    """One token, so many times over."""

    token: int
    times: int


class NextToken(NamedTuple):
    request: str
    token: int


@dataclass(frozen=True)
class OnRequest(Command):
    request: str


@dataclass(frozen=True)
class Admit(OnRequest):
    """Match the prompt, all but its last token, and lock the match."""

    verb = "admit"
    prompt: tuple[Tokens, ...]


class AdmitShielded(Admit):
    """For a model that always attends to the prompt, whose peers must then stay."""

    verb = "admit_shielded"


class Readmit(OnRequest):
    """Admit a retracted request again, with its output appended to its prompt."""

    verb = "readmit"


@dataclass(frozen=True)
class Prefill(Command):
    """Compute that many more tokens of each prompt, or as many as are left."""

    verb = "prefill"
    batch: tuple[Growth, ...]


class Preallocate(OnRequest):
    """Receive a whole prompt that was computed elsewhere, with peers for its tail alone."""

    verb = "preallocate"


@dataclass(frozen=True)
class Decode(Command):
    verb = "decode"
    batch: tuple[NextToken, ...]


@dataclass(frozen=True)
class Reserve(Command):
    """Allocate past the committed length, and fill that with drafts."""

    verb = "reserve"
    drafts: int
    requests: tuple[str, ...]


@dataclass(frozen=True)
class Commit(OnRequest):
    """Accept these tokens in place of the first drafts."""

    verb = "commit"
    accepted: tuple[Tokens, ...]


class Checkpoint(OnRequest):
    verb = "checkpoint"


class Finish(OnRequest):
    verb = "finish"


class Abort(OnRequest):
    """Finish without inserting."""

    verb = "abort"


class Retract(OnRequest):
    verb = "retract"


class UnlockSwa(OnRequest):
    verb = "unlock_swa"


@dataclass(frozen=True)
class Evict(Command):
    verb = "evict"
    full: int = 0  # In tokens, both.
    swa: int = 0


class Flush(Command):
    verb = "flush"


Allocation = Prefill | Preallocate | Decode | Reserve
Ending = Finish | Abort | Retract
CACHE_COMMANDS: tuple[type[Command], ...] = (
    *(Admit, AdmitShielded, Readmit, Prefill, Preallocate, Decode, Reserve, Commit),
    *(Checkpoint, Finish, Abort, Retract, UnlockSwa, Evict, Flush, BeginGroup, EndGroup),
)


def spell(stretches: tuple[Tokens, ...]) -> bytes:
    return b"".join(bytes([token]) * times for token, times in stretches)


def requests_of(command: Command) -> list[str]:
    if isinstance(command, Prefill | Decode):
        return [name for name, _ in command.batch]
    if isinstance(command, Reserve):
        return list(command.requests)
    return [command.request] if isinstance(command, OnRequest) else []
