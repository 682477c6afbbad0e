"""The effect of each cache command, and the order in which a snapshot is judged.

Safety is demanded. Policy (victims, node boundaries, margins, when a floor advances) is read from
the snapshot, and adopted once it has been found legal.
"""

from collections.abc import Iterator, Sequence

from kvoracle import properties
from kvoracle.cache import commands as c
from kvoracle.cache import legality, prefixes, rows
from kvoracle.cache.answers import judge_answers
from kvoracle.cache.data import Data
from kvoracle.cache.host import HostTier
from kvoracle.cache.ownership import judge_ownership
from kvoracle.cache.snapshot import CacheSnapshot
from kvoracle.cache.state import CacheState, Request, SwaLock, describe
from kvoracle.commands import BeginGroup, Command, EndGroup
from kvoracle.geometry import Geometry, Variant
from kvoracle.properties import Violation

Result = Sequence[int] | bool | None  # Of an allocation: the slots to write, granted, or refused.


class CacheOracle(CacheState):
    def __init__(self, geometry: Geometry, caches_prefixes: bool = True) -> None:
        super().__init__(geometry, caches_prefixes)
        self._data = Data(self)
        self._host_tier = self.host and HostTier(self, self._data)

    def check(self, command: Command) -> None:
        """Raise `Illegal` unless a legal scheduler may give this command now."""
        legality.check(self, command)

    def step(self, command: Command, result: Result, after: CacheSnapshot) -> list[Violation]:
        """Take a legal command as the target did. Raises what is unsafe, and returns the waste."""
        refused = isinstance(command, c.Allocation) and (result is None or result is False)
        waste = list(self._refusal_waste(command)) if refused else []
        before = self.table
        # Those that insert, each with where its own pages began.
        self._inserters: list[tuple[Request, int]] = []
        if self._host_tier:
            self._host_tier.begin(command, after)

        written = {} if refused else self._apply(command, after, waste)
        self._adopt_rows(command, refused, written, after)
        self.table = prefixes.read_table(self, after)
        judge_ownership(self, after)
        prefixes.judge_locks(self, command, before, bool(self._host_tier and self._host_tier.ended))
        self._judge_data(command, written, result)
        prefixes.judge_sizes(self, after)
        if isinstance(command, c.Evict | c.Flush):
            prefixes.judge_eviction(self, command, before)
        judge_answers(self, command, after.answers, written, before)
        if self._host_tier:
            waste += self._host_tier.judge(command, after)
        for inserter in self._inserters if self.caches_prefixes else ():
            waste += self._insert_waste(*inserter)
        return waste

    def _apply(
        self, command: Command, after: CacheSnapshot, waste: list[Violation]
    ) -> dict[str, range]:
        """Change the requests. Returns the positions that the command writes, by request."""
        requests = self.requests
        lengths = self.lengths_after(command)
        if isinstance(command, c.Admit | c.Readmit):
            waste += self._admit(command, after)
        elif isinstance(command, c.Decode):
            for name, token in command.batch:
                requests[name].tokens += bytes([token])
        elif isinstance(command, c.Reserve):
            for name, length in lengths.items():
                requests[name].drafted = length
        elif isinstance(command, c.Commit):
            request = requests[command.request]
            request.tokens += c.spell(command.accepted)
            request.drafted, lengths = 0, {command.request: len(request.tokens)}
        elif isinstance(command, c.Preallocate):
            requests[command.request].swa_lock = SwaLock.EITHER
        elif isinstance(command, c.UnlockSwa):
            requests[command.request].swa_lock = SwaLock.RELEASED
        elif isinstance(command, c.Checkpoint):
            request = requests[command.request]
            request.swa_lock = SwaLock.HELD
            self._inserters.append((request, request.row.protected))
        elif isinstance(command, c.Resume | c.Trim | c.AbortTurn):
            waste += self._take_turn(command, after)
        elif isinstance(command, c.Ending):
            requests[command.request].ending = command
        elif isinstance(command, c.Retire):
            del self.flights[0]
        elif isinstance(command, BeginGroup | EndGroup):
            self.pools.apply(command, None, self.pools.mapping)
        for name in lengths:
            requests[name].started = True
        if self.geometry.overlap and isinstance(command, c.Launch):
            self.flights.append({name: requests[name].row.committed for name in lengths})
        self._release_ended()
        return {name: range(requests[name].row.committed, stop) for name, stop in lengths.items()}

    def _take_turn(self, command: c.OnRequest, after: CacheSnapshot) -> Iterator[Violation]:
        request = self.requests[command.request]
        request.drafted = 0
        if isinstance(command, c.Resume):
            request.turn_start = request.row.committed
            request.tokens += c.spell(command.prompt)
            request.prompt_length = len(request.tokens)
        elif isinstance(command, c.AbortTurn):
            start, request.turn_start = request.turn_start, 0
            request.tokens, request.prompt_length = request.tokens[:start], start
            request.row = request.row._replace(committed=start)
            if command.request not in after.rows:
                request.ending = c.Retract(command.request)
                # Once a peer or a lock is gone, or the turn is cached, going back is policy.
                intact = request.swa_lock is SwaLock.HELD and not self.peerless(request.row)
                if intact and request.row.protected + self.shift <= start:
                    yield properties.ReleaseNeedless([(command.request, "kept", "released")])

    def _release_ended(self) -> None:
        for name, request in list(self.requests.items()):
            if request.ending and self.first_query_in_flight(name) is None:
                del self.requests[name]
                if isinstance(request.ending, c.Retract):
                    self.retracted[name] = request
                elif isinstance(request.ending, c.Finish):
                    self._inserters.append((request, request.row.protected))

    def _admit(self, command: c.Admit | c.Readmit, after: CacheSnapshot) -> list[Violation]:
        name = command.request
        if isinstance(command, c.Admit):
            tokens = c.spell(command.prompt)
            shield = len(tokens) if isinstance(command, c.AdmitShielded) else 0
        else:
            earlier = self.retracted.pop(name)
            tokens, shield = earlier.tokens, earlier.shield
        request = self.requests[name] = Request(tokens, len(tokens), shield)
        longest = self.longest_match(tokens)
        match = after.rows[name].committed if name in after.rows else 0
        row = [(f"match of {describe(tokens)}", longest, match)]
        if match > longest or not self.is_valid_match(tokens, match):
            raise properties.MatchInvalid(row)
        request.row = request.row._replace(committed=match, protected=match)
        tree = self.host if self.host and self.one_tree else self
        cached = sum(map(tree.holds, self.path(tokens, self.end_of(tokens) - 1)))
        request.branch = cached * self.page_size if cached * self.page_size > match else 0
        return [properties.MatchShort(row)] if match < longest else []

    def _adopt_rows(
        self, command: Command, refused: bool, written: dict[str, range], after: CacheSnapshot
    ) -> None:
        if after.rows.keys() != self.requests.keys():
            raise properties.RowChanged([("requests", sorted(self.requests), sorted(after.rows))])
        named = c.requests_of(command)
        for name, request in self.requests.items():
            row = after.rows[name]
            if name in named and not refused:
                commits = name in written and not isinstance(command, c.Reserve)
                committed = written[name].stop if commits else request.row.committed
                rows.judge_row(self, command, name, row, committed)
            else:
                try:
                    rows.judge_untouched(self, name, row)
                except properties.RowChanged as change:
                    if refused:
                        raise properties.RefusalChangedState(change.differences) from None
                    raise
            request.row = row

    def _judge_data(self, command: Command, written: dict[str, range], result: Result) -> None:
        requests = self.requests
        if isinstance(result, Sequence):
            slots = [requests[name].row.slots[p] for name, span in written.items() for p in span]
            if list(result) != slots:
                raise properties.AllocLayout([("slots to write", slots, list(result))])
        self._data.forget_freed()
        for name, span in written.items():
            if isinstance(command, c.Preallocate):  # All that it does not share arrives.
                span = range(requests[name].row.protected, span.stop)
            self._data.write(requests[name], span)
        for name, request in requests.items():
            computed = name in written and isinstance(command, c.Prefill | c.Commit)
            first_query = written[name].start if computed else request.row.committed - 1
            if (in_flight := self.first_query_in_flight(name)) is not None:
                first_query = min(first_query, in_flight)
            self._data.judge_request(name, request, first_query)
        self._data.judge_cache()

    def _refusal_waste(self, command: Command) -> Iterator[Violation]:
        if self.fits(command):
            demand = f"{self.demand(command)} pages, all free or unlocked"
            yield properties.RefusalNeedless([(demand, "granted", "refused")])

    def _insert_waste(self, request: Request, own_from: int) -> Iterator[Violation]:
        """All that it computed should now be cached, and its own part of the last window live."""
        tokens, stop = request.tokens, request.row.committed - self.shift
        one_pool = self.geometry.variant is Variant.PURE_SWA
        if one_pool and (request.shield or stop > self.geometry.window):
            stop = min(stop, request.shield)  # The rest is the window's, and may have left.
        stop -= stop % self.page_size
        if own_from < request.branch < stop:
            return  # It may stop there instead, so that the next such prompt finds a window.
        live = self.path(tokens, stop, max(own_from, stop - self.geometry.window))
        for key in self.path(tokens, stop):
            if key not in self.table or (key in live and not self.table[key].live):
                actual = "a tombstone" if key in self.table else "absent"
                yield properties.InsertDropped([(describe(key), "cached", actual)])
                return
