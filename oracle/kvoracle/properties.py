"""Every property that a target can break. Users script against these names."""

from collections.abc import Iterable
from dataclasses import replace
from enum import StrEnum
from typing import ClassVar, NamedTuple, Self

from kvoracle.subjects import Subject

MOST_DIFFERENCES = 4096  # Named for one pool or mapping, in which millions may differ.


class Illegal(Exception):
    """A legal caller would not give this command in this state. The message says why."""


class Category(StrEnum):
    """The most serious first."""

    CORRUPTION = "corruption"
    CRASH = "crash"
    STALL = "stall"
    CONTRACT = "contract"
    SYNC = "sync"
    WASTE = "waste"


class Difference(NamedTuple):
    subject: Subject
    expected: str
    actual: str


class Violation(Exception):
    """A broken property. Each has a type of its own, so that Hypothesis keeps bugs apart."""

    name: ClassVar[str]
    category: ClassVar[Category]
    sentence: ClassVar[str]

    def __init__(self, differences: Iterable[tuple[object, object, object]]) -> None:
        """Each is a subject, what was expected, and what is so. Plain text may be a subject."""
        self.differences = tuple(
            Difference(
                what if isinstance(what, Subject) else Subject(str(what)), str(due), str(now)
            )
            for what, due, now in differences
        )
        super().__init__(self.differences)

    def in_tier(self, tier: str) -> Self:
        return type(self)((replace(s, tier=tier), due, now) for s, due, now in self.differences)

    def __str__(self) -> str:
        rows = (f"{d.subject}: expected {d.expected}, actual {d.actual}" for d in self.differences)
        return "\n  ".join([f"{self.name}: {self.sentence}", *rows])


PROPERTIES: dict[str, type[Violation]] = {}


def _define(category: Category, name: str, sentence: str) -> type[Violation]:
    class_name = name.title().replace(".", "").replace("_", "")
    fields = {"name": name, "category": category, "sentence": sentence, "__module__": __name__}
    PROPERTIES[name] = type(class_name, (Violation,), fields)
    return PROPERTIES[name]


CORRUPTION, CRASH, STALL, CONTRACT, SYNC, WASTE = Category

PageInvalid = _define(
    CORRUPTION, "page.invalid", "The padding page, or one outside the pool, is in circulation."
)
PageFreeTwice = _define(CORRUPTION, "page.free_twice", "A page is on the free list twice.")
PageFreedWhileHeld = _define(
    CORRUPTION, "page.freed_while_held", "A page that still has an owner is on the free list."
)
PageFreedEarly = _define(
    CORRUPTION, "page.freed_early", "A page freed inside a group is free before the group ends."
)
PageLeaked = _define(CORRUPTION, "page.leaked", "A page has no owner and is not on the free list.")
PageOwnedTwice = _define(CORRUPTION, "page.owned_twice", "A page was given to a second owner.")
PageMiscounted = _define(
    CORRUPTION, "page.miscounted", "A page's reference count is not the number of its holders."
)
PeerStale = _define(CORRUPTION, "peer.stale", "A slot that has no SWA peer still maps to one.")
PeerMissing = _define(CORRUPTION, "peer.missing", "A slot that should have an SWA peer maps to 0.")
PeerWrong = _define(CORRUPTION, "peer.wrong", "A slot maps to an SWA slot that is not its peer.")
MappingReplaced = _define(
    CORRUPTION, "mapping.replaced", "The mapping that attention kernels read moved or changed size."
)
AllocLayout = _define(
    CORRUPTION, "alloc.layout", "The slots handed out do not fill each request's pages in order."
)
SizeWrong = _define(CORRUPTION, "size.wrong", "A reported size is not exact.")
RefusalChangedState = _define(
    CORRUPTION, "refusal.changed_state", "A refused allocation changed the pools or the mapping."
)
ResultRewritten = _define(
    CORRUPTION, "result.rewritten", "A later call rewrote slots that an allocation had returned."
)
ArgumentRewritten = _define(
    CORRUPTION, "argument.rewritten", "A call wrote into a tensor that its caller passed."
)
RowWatermarks = _define(
    CORRUPTION, "row.watermarks", "A request's lengths or its floor are out of order."
)
RowChanged = _define(CORRUPTION, "row.changed", "A row changed where the command had no business.")
RowDetached = _define(
    CORRUPTION, "row.detached", "A row's protected prefix is not the cache's pages for its tokens."
)
CacheMalformed = _define(
    CORRUPTION, "cache.malformed", "The cached prefixes are not whole pages, unbroken and distinct."
)
LockMissing = _define(CORRUPTION, "lock.missing", "A page that a request relies on is not locked.")
LockLeaked = _define(CORRUPTION, "lock.leaked", "A page is locked that no request holds.")
EvictedLocked = _define(
    CORRUPTION, "evicted.locked", "A locked page or peer was freed or replaced."
)
EvictShort = _define(
    CORRUPTION, "evict.short", "An eviction stopped short of its demand with unlocked pages left."
)
MatchInvalid = _define(
    CORRUPTION, "match.invalid", "A match is not a cached prefix with a whole live window."
)
DataMissing = _define(CORRUPTION, "data.missing", "Attention would read a peer that is gone.")
DataWrong = _define(
    CORRUPTION, "data.wrong", "Attention would read a slot that holds other tokens' data."
)
DataLost = _define(
    CORRUPTION, "data.lost", "Cached data that a copy was to keep is in neither tier."
)
CopyMalformed = _define(
    CORRUPTION, "copy.malformed", "A copy does not pair its slots, or changed while in flight."
)
StreamUnordered = _define(
    CORRUPTION, "stream.unordered", "Memory is rewritten while work that reads it has yet to run."
)
InputWrong = _define(
    CORRUPTION,
    "input.wrong",
    "A forward step is not given a request's tokens, with a slot for each.",
)
OutputWrong = _define(
    CORRUPTION, "output.wrong", "A client gets wrong tokens, or an end that is not the true one."
)
OutputAfterEnd = _define(
    CORRUPTION, "output.after_end", "A client gets output for a request that has ended."
)
RequestOutlived = _define(CORRUPTION, "request.outlived", "A request keeps running after its end.")
CrashException = _define(CRASH, "crash.exception", "A legal call raised an exception.")
CrashDied = _define(CRASH, "crash.died", "The process died during a legal call.")
CrashHang = _define(CRASH, "crash.hang", "A legal call did not return.")
CrashOutOfBounds = _define(
    CRASH, "crash.out_of_bounds", "A kernel reads or writes outside the tensors that it was given."
)
StallWaiting = _define(STALL, "stall.waiting", "A request waits, and the engine runs nothing.")
StallLivelock = _define(
    STALL, "stall.livelock", "The engine keeps computing, and no request gets any further."
)
StallAbort = _define(STALL, "stall.abort", "A request keeps running after its abort.")
ContractBroken = _define(
    CONTRACT, "contract.broken", "The cache makes an illegal call to its own allocator."
)
ContractMissed = _define(CONTRACT, "contract.missed", "A broken contract did not fire at the call.")
ContractMisfired = _define(
    CONTRACT, "contract.misfired", "A contract fired needlessly, twice, or for the wrong slots."
)
SyncHostWait = _define(SYNC, "sync.host_wait", "The host waits for the device.")
SyncUnknownOperation = _define(
    SYNC, "sync.unknown_operation", "A torch operation ran that is not known to be free of waits."
)
SyncNeedlessSettle = _define(
    SYNC, "sync.needless_settle", "The host waited for a count of freed pages that it did not need."
)
RefusalNeedless = _define(WASTE, "refusal.needless", "A request was refused with room to spare.")
RefusalLaunched = _define(
    WASTE, "refusal.launched", "Work was launched on the device for an allocation that was refused."
)
MatchShort = _define(WASTE, "match.short", "A match is shorter than the longest valid one.")
InsertDropped = _define(WASTE, "insert.dropped", "An insert left out what could have been reused.")
ReleaseNeedless = _define(
    WASTE, "release.needless", "An aborted turn released a request that could have gone back."
)
