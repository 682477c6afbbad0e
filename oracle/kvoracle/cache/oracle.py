"""One step of the cache layer.

Safety is demanded. Policy (victims, node boundaries, margins, when a floor advances) is the
target's: each part of its snapshot is first judged, and then adopted as the oracle's state. The
functions named `judge_*` and `read_*` change nothing.

A step that is not `whole` judges the command's own outcome, and takes the pools on trust. Who owns
each page, the locks and the data then wait for the next whole comparison.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvoracle import properties, subjects
from kvoracle.cache import host, prefixes
from kvoracle.cache.answers import judge_answers
from kvoracle.cache.commands import Allocation, CacheCommand
from kvoracle.cache.commands.allocation import filled_slots
from kvoracle.cache.copies import CopiesInFlight, CopyRecord
from kvoracle.cache.data import Data
from kvoracle.cache.effect import Effect
from kvoracle.cache.locks import judge_locks
from kvoracle.cache.ownership import read_owners
from kvoracle.cache.rows import judge_rows
from kvoracle.cache.snapshot import CacheSnapshot
from kvoracle.cache.state import CacheState
from kvoracle.geometry import Geometry
from kvoracle.legality import require
from kvoracle.properties import Illegal, Violation

Result = Sequence[int] | bool | None  # Of an allocation: the slots to write, granted, or refused.


class CacheOracle(CacheState):
    def __init__(self, geometry: Geometry, caches_prefixes: bool = True) -> None:
        super().__init__(geometry, caches_prefixes)
        self._data = Data(self)
        self._in_flight = self.host and CopiesInFlight(self, self._data)

    def check(self, command: CacheCommand) -> None:
        """Raise `Illegal` unless a legal scheduler may give this command now."""
        if not command.applies(self.geometry):
            lacks = f"without the {command.feature} feature " if command.feature else ""
            raise Illegal(f"a {self.geometry.variant} cache {lacks}has no {command.verb}")
        if self.in_group:
            require(command.allowed_in_group, f"{command.verb} does not come inside a free group")
        command.require(self)

    def compare(self, snapshot: CacheSnapshot) -> None:
        """A whole comparison between two commands."""
        self.step(_NoCommand(), None, snapshot)

    def step(
        self, command: CacheCommand, result: Result, after: CacheSnapshot, whole: bool = True
    ) -> list[Violation]:
        """Take a legal command as the target did. Raises what is unsafe, and returns the waste."""
        before, ended = self.table, list[CopyRecord]()
        if after.host is not None:
            self.copy_policy = self.host_tier.copy_policy = after.copy_policy

        if isinstance(command, Allocation) and (result is None or result is False):
            waste, effect = list(command.judge_refusal(self)), command.refusal()
        else:
            waste = list(command.judge(self, after))
            effect = command.apply(self, after)
        if self._in_flight:
            host.judge_copies(self, effect, after)
            ended = self._in_flight.follow(effect, after)

        judge_rows(self, effect, after)
        for name, request in self.requests.items():
            request.row = after.rows[name]
        _adopt_tier(self, after, whole, unlocks=effect.unlocks or bool(ended))
        self._write(effect, result)
        if whole:
            self._read(effect)
        prefixes.judge_sizes(self, after)
        prefixes.judge_eviction(self, effect.eviction, before)
        judge_answers(self, after.answers, command.due_answers(self, effect, before))

        if self._in_flight and after.host is not None:
            host_before = self.host_tier.table
            with _on_the_host():
                self._adopt_host(self._in_flight, effect, after.host, whole, unlocks=bool(ended))
            host.judge_nothing_lost(self, effect, ended, (before, host_before))
            waste += host.judge_waste(self, effect, ended, before)
        for insert in effect.inserts if self.caches_prefixes else ():
            waste += prefixes.judge_insert(self, insert)
        return waste

    def _write(self, effect: Effect, result: Result) -> None:
        """What the step computes."""
        if isinstance(result, Sequence) and list(result) != (due := filled_slots(self, effect)):
            raise properties.AllocLayout([("slots to write", due, list(result))])
        self._data.forget_freed()
        for name, change in effect.rows.items():
            request, filled = self.requests[name], change.filled
            if filled:
                start = request.row.protected if change.refills else filled.start
                self._data.write(request, range(start, filled.stop))

    def _read(self, effect: Effect) -> None:
        """All that attention would."""
        for name, request in self.requests.items():
            of_this_step = effect.rows[name].first_query if name in effect.rows else None
            queries = request.row.committed - 1, of_this_step, self.first_query_in_flight(name)
            self._data.judge_request(name, request, min(q for q in queries if q is not None))
        self._data.judge_cache()

    def _adopt_host(
        self,
        in_flight: CopiesInFlight,
        effect: Effect,
        after: CacheSnapshot,
        whole: bool,
        *,
        unlocks: bool,
    ) -> None:
        tier, before = self.host_tier, self.host_tier.table
        tier.shared = self.table if self.copy_policy.host_extends_device else {}
        _adopt_tier(tier, after, whole, unlocks=unlocks)
        in_flight.host_data.forget_freed()
        if whole:
            host.judge_data(in_flight)
        prefixes.judge_sizes(tier, after)
        prefixes.judge_eviction(tier, effect.host_eviction, before)


class _NoCommand(CacheCommand):
    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        return Effect()


def _adopt_tier(tier: CacheState, after: CacheSnapshot, whole: bool, *, unlocks: bool) -> None:
    """Adopts a tier's prefixes and page owners, then checks its pools and locks against them."""
    before = tier.table
    tier.table, tier.tally = prefixes.read_table(tier, after, whole)
    if not whole:
        tier.pools.trust(after.allocator)
        return
    tier.adopt(read_owners(tier, after))
    tier.pools.compare(after.allocator)
    judge_locks(tier, before, unlocks=unlocks)


@contextmanager
def _on_the_host() -> Iterator[None]:
    """The same rules judge both tiers, and do not know which they are looking at."""
    try:
        yield
    except Violation as violation:
        raise violation.in_tier(subjects.HOST) from None
