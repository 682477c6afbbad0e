"""What clients do, as data. The engine receives their commands, in order, in the next `step`."""

from dataclasses import dataclass
from enum import StrEnum

from kvoracle.commands import Command
from kvoracle.tokens import Tokens


class Delivery(StrEnum):
    STREAMED = "streamed"
    WHOLE = "whole"


class EndOfSequence(StrEnum):
    """The model never says it, but an engine plans otherwise for a request that ignores it."""

    STOPS = "stops"
    IGNORED = "ignored"


class Extra(StrEnum):
    """What a client may ask for beside each token. The model makes it from that token."""

    NONE = "none"
    LOGPROBS = "logprobs"
    HIDDEN_STATES = "hidden_states"


class Drafts(StrEnum):
    """How many of the drafter's guesses are right, each time."""

    SOME = "some"
    RIGHT = "right"
    WRONG = "wrong"


class Arrival(StrEnum):
    """How much of a load has come. Anything but the whole is a failure."""

    WHOLE = "whole"
    HALF = "half"
    NOTHING = "nothing"


class PauseMode(StrEnum):
    RETRACT = "retract"  # Running requests give up their KV.
    IN_PLACE = "in_place"


@dataclass(frozen=True, kw_only=True)
class Sending(Command):
    """The options of a new request."""

    new: int = 1  # The most tokens in its answer.
    stop: int = 0  # This token of its answer, counted from 1, is its stop token. 0 for none.
    priority: int = 0  # The higher goes first.
    output: Delivery = Delivery.STREAMED
    eos: EndOfSequence = EndOfSequence.STOPS
    extra: Extra = Extra.NONE
    salt: int = 0  # Requests with different ones must share no KV.
    drafts: Drafts = Drafts.SOME
    remote: int = 0  # The KV of so many tokens of its prompt can be loaded from elsewhere.


@dataclass(frozen=True)
class Submit(Sending):
    verb = "submit"
    request: str
    prompt: tuple[Tokens, ...]


@dataclass(frozen=True)
class Follow(Sending):
    """A next turn: its prompt is the earlier request's, the answer to that, and then `prompt`."""

    verb = "follow"
    request: str
    earlier: str
    prompt: tuple[Tokens, ...]


@dataclass(frozen=True)
class Turn(Sending):
    """In a session, which its first turn opens. The engine is sent only the new tokens.

    They follow the prompt and the answer of the session's latest turn that was answered in full.
    """

    verb = "turn"
    request: str
    session: str
    prompt: tuple[Tokens, ...]


@dataclass(frozen=True)
class Close(Command):
    """A turn that is under way goes on to its end."""

    verb = "close"
    session: str


@dataclass(frozen=True)
class Step(Command):
    """One iteration of the engine's loop."""

    verb = "step"


@dataclass(frozen=True)
class Abort(Command):
    """Legal in every state, as an abort may cross the request's end on its way."""

    verb = "abort"
    request: str


@dataclass(frozen=True)
class AbortAll(Command):
    verb = "abort_all"


@dataclass(frozen=True)
class Flush(Command):
    """The engine may decline. If it agrees, no KV from before is valid, as after new weights."""

    verb = "flush"


@dataclass(frozen=True)
class Pause(Command):
    """No request is sent until `resume`."""

    verb = "pause"
    mode: PauseMode = PauseMode.RETRACT


@dataclass(frozen=True)
class Resume(Command):
    verb = "resume"


@dataclass(frozen=True)
class Land(Command):
    """The load of that request comes to its end. Until then it takes as long as it likes."""

    verb = "land"
    request: str
    arrives: Arrival = Arrival.WHOLE


@dataclass(frozen=True)
class CatchUp(Command):
    """All that the device and the storage have been given ends now. Else it takes a few steps."""

    verb = "catch_up"
    stored: Arrival = (
        Arrival.WHOLE
    )  # How much of a prefetch the storage reads. With none, writes fail too.


Asking = Submit | Follow | Turn
SCHEDULER_COMMANDS = (
    Submit,
    Follow,
    Turn,
    Close,
    Step,
    Abort,
    AbortAll,
    Flush,
    Pause,
    Resume,
    Land,
    CatchUp,
)
