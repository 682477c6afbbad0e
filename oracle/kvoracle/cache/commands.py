"""What a scheduler can ask of a cache, as data. A token is a number below 256."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from kvoracle.commands import BeginGroup, Command, EndGroup, Growth
from kvoracle.geometry import Feature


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
    """Finish with no need to insert. What it has computed is sound, so inserting is safe."""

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


@dataclass(frozen=True)
class Resume(OnRequest):
    """Begin another turn in the same row."""

    verb = "resume"
    prompt: tuple[Tokens, ...]


class Trim(OnRequest):
    verb = "trim"


class AbortTurn(OnRequest):
    """Go back to the turn's start, or if it cannot, be retracted with the tokens before that."""

    verb = "abort_turn"


class Retire(Command):
    """The oldest step in flight has run."""

    verb = "retire"


@dataclass(frozen=True)
class OnCopy(Command):
    copy: str


@dataclass(frozen=True)
class BackUp(OnCopy):
    """Start to copy the device's longest match of all these tokens to the host."""

    verb = "back_up"
    tokens: tuple[Tokens, ...]


@dataclass(frozen=True)
class LoadBack(OnCopy):
    """Start to copy the host's match of this prompt to the device, if it is the longer."""

    verb = "load_back"
    tokens: tuple[Tokens, ...]


class WriteBack(OnCopy):
    """Move unlocked pages of the cache's choice to the host: they go once the host has them."""

    verb = "write_back"


class Acknowledge(OnCopy):
    verb = "acknowledge"


@dataclass(frozen=True)
class EvictHost(Command):
    verb = "evict_host"
    full: int = 0
    swa: int = 0


StartCopy = BackUp | LoadBack | WriteBack
Launch = Prefill | Decode | Reserve
Allocation = Prefill | Preallocate | Decode | Reserve
Ending = Finish | Abort | Retract
FEATURE_OF: dict[type[Command], Feature] = {
    **dict.fromkeys((BackUp, LoadBack, WriteBack, Acknowledge, EvictHost), Feature.HOST),
    **dict.fromkeys((Resume, Trim, AbortTurn), Feature.STREAMING),
    Retire: Feature.OVERLAP,
}
CACHE_COMMANDS: tuple[type[Command], ...] = (
    *(Admit, AdmitShielded, Readmit, Prefill, Preallocate, Decode, Reserve, Commit),
    *(Checkpoint, Finish, Abort, Retract, UnlockSwa, Evict, Flush, BeginGroup, EndGroup),
    *FEATURE_OF,
)


def spell(stretches: tuple[Tokens, ...]) -> bytes:
    return b"".join(bytes([token]) * times for token, times in stretches)


def stretches(tokens: bytes) -> tuple[Tokens, ...]:
    return tuple(Tokens(token, len(list(same))) for token, same in groupby(tokens))


def requests_of(command: Command) -> list[str]:
    if isinstance(command, Prefill | Decode):
        return [name for name, _ in command.batch]
    if isinstance(command, Reserve):
        return list(command.requests)
    return [command.request] if isinstance(command, OnRequest) else []
