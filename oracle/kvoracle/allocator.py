"""The effect of each allocator command, and the comparison with what a target did.

- Any free page may be handed out. A run fills its pages in order, and so do its peers.
- A free takes whole pages. Inside a group they are unmapped at once, and free only at its end.
- A refusal changes nothing, and is waste unless a pool is short.
- After every command the free lists are equal page by page, and the mapping entry by entry.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvoracle import commands as c
from kvoracle import legality, properties, subjects
from kvoracle.geometry import Variant
from kvoracle.pool import FREE, PENDING, PENDING_REPEATABLE
from kvoracle.state import AllocatorState, Run
from kvoracle.subjects import Subject

Result = Sequence[int] | int | None  # Slots, a size, or None: a refusal, or nothing to return.


class AllocatorSnapshot(NamedTuple):
    free: Sequence[int]  # The free list of the full pool, or of the only one. Duplicates are kept.
    swa_free: Sequence[int] = ()  # A hybrid's other free list.
    mapping: NDArray[np.int64] = np.zeros(0, np.int64)  # A single pool has none.


class AllocatorOracle(AllocatorState):
    def check(self, command: c.Command) -> None:
        """Raise `Illegal` unless a legal caller may give this command now."""
        legality.check(self, command)

    def step(self, command: c.Command, result: Result, after: AllocatorSnapshot) -> None:
        """Take a legal command as the target did, and raise the `Violation` that it shows."""
        if isinstance(command, c.Allocation | c.Pair) and result is None:
            self._judge_refusal(command, after)
        else:
            self._judge_answer(command, result)
            self.apply(command, result, after.mapping)
            self.compare(after)

    def apply(self, command: c.Command, result: Result, mapping: NDArray[np.int64]) -> None:
        """Change the state. The target's result and mapping tell which pages it chose."""
        if isinstance(command, c.Allocation):
            self._allocate(command, _slots(result), mapping)
        elif isinstance(command, c.AnyFree):
            self._free(command)
        elif isinstance(command, c.Pair):
            self._pair(command, _slots(result))
        elif isinstance(command, c.MovePeers):
            source = self.slots(command.source)
            self.mapping[self.slots(command.target)] = self.mapping[source]
            self.mapping[source] = 0
        elif isinstance(command, c.BeginGroup):
            self.in_group = True
        elif isinstance(command, c.EndGroup):
            self.in_group = False
            self.full.end_group()
            self.swa.end_group()
        elif isinstance(command, c.Clear):
            self.reset()

    def _judge_answer(self, command: c.Command, result: Result) -> None:
        if isinstance(command, c.AskSize):
            if result != (size := self.available_size(command.side)):
                raise properties.SizeWrong([(command.verb, size, result)])
        elif isinstance(command, c.Translate):
            peers = self.mapping[self.slots(command.span)].tolist()
            if result != peers:
                raise properties.PeerWrong([("translated slots", peers, result)])

    def available_size(self, side: c.Side) -> int:
        pools = {c.Side.FULL: [self.full], c.Side.SWA: [self.swa]}.get(side, [self.full, self.swa])
        return min(pool.free_count() for pool in pools) * self.page_size

    def compare(self, snapshot: AllocatorSnapshot) -> None:
        """Demand the same free pages and the same mapping, entry by entry."""
        faults = [self.full.fault_in(snapshot.free)]
        if self.geometry.hybrid:
            faults.append(self.swa.fault_in(snapshot.swa_free))
        for first in filter(None, faults):  # In both pools, or one leak would hide another.
            alike = (fault for fault in faults if type(fault) is type(first))
            raise type(first)(row for fault in alike if fault for row in fault.differences)
        if self.geometry.variant is Variant.SINGLE:
            return
        expected, actual = self.mapping, snapshot.mapping
        self.check_mapping_size(actual)
        differs = expected != actual
        if not np.count_nonzero(differs):
            return
        for violation, where in (
            (properties.PeerStale, differs & (expected == 0)),
            (properties.PeerMissing, differs & (actual == 0)),
            (properties.PeerWrong, differs),
        ):
            if where.any():
                raise violation(
                    (self._entry(slot), expected[slot], actual[slot])
                    for slot in where.nonzero()[0][: properties.MOST_DIFFERENCES]
                )

    def trust(self, snapshot: AllocatorSnapshot) -> None:
        """Adopt the free pages and the mapping, unjudged. The target may go on changing that."""
        self.full.trust(snapshot.free)
        if self.geometry.hybrid:
            self.swa.trust(snapshot.swa_free)
            self.check_mapping_size(snapshot.mapping)
            self.mapping = snapshot.mapping

    def _judge_refusal(self, command: c.Command, after: AllocatorSnapshot) -> None:
        try:
            self.compare(after)
        except properties.Violation as change:
            raise properties.RefusalChangedState(change.differences) from None
        if not self.is_short(command):
            full, swa = self.demand(command)
            free = self.full.free_count(), self.swa.free_count()
            demand = f"{full} of {free[0]} free pages"
            demand += f", {swa} of {free[1]} free SWA pages" if swa else ""
            raise properties.RefusalNeedless([(demand, "granted", "refused")])

    def _allocate(
        self, command: c.Allocation, slots: list[int], mapping: NDArray[np.int64]
    ) -> None:
        size, batch = self.page_size, c.growths(command)
        token_count = sum(tokens for _, tokens in batch)
        peerless_count = 0 if self.geometry.hybrid else token_count
        if isinstance(command, c.ExtendTail):
            peerless_count = token_count - command.tail
        if isinstance(command, c.AllocFull):
            slots = self._check_whole_pages(slots, self.geometry.pages_for(token_count))
            slots, peerless_count = slots[:token_count], token_count
        if len(slots) != token_count:
            raise properties.AllocLayout([("number of slots", token_count, len(slots))])

        index = 0
        for name, tokens in batch:
            stop = index + tokens
            while index < stop:  # A page at a time.
                count = min(size - self.length(name) % size, stop - index)
                self._fill_page(name, slots[index : index + count])
                if index >= peerless_count:
                    self._give_peers(slots[index], count, mapping)
                index += count

    def _fill_page(self, name: str, slots: list[int]) -> None:
        position, size = self.length(name), self.page_size
        if position % size == 0:
            self._give_page(name, slots[0] // size)
        run = self.runs[name]
        run.length += len(slots)
        first = run.pages[-1] * size + position % size
        if slots != (expected := list(range(first, first + len(slots)))):
            text = f"slots of {name} from {position}"
            subject = Subject(text, request=name, positions=range(position, position + 1))
            raise properties.AllocLayout([(subject, expected, slots)])

    def _give_peers(self, slot: int, count: int, mapping: NDArray[np.int64]) -> None:
        if slot % self.page_size:
            self.pair(slot, self.mapping.item(slot - 1) + 1, count)
            return
        self.check_mapping_size(mapping)
        if mapping.item(slot) == 0:
            raise properties.PeerMissing([(self._entry(slot), "a new peer", 0)])
        self.swa.take(peer_page := mapping.item(slot) // self.page_size)
        self.pair(slot, peer_page * self.page_size, count)

    def _give_page(self, name: str, page: int) -> None:
        self.full.take(page)
        run = self.runs.setdefault(name, Run())
        run.pages.append(page)
        if page in self.last_owner:
            previous_name, index = self.last_owner[page]
            previous = self.runs[previous_name]
            previous.lost.add(index)
            if len(previous.lost) == len(previous.pages):
                del self.runs[previous_name]
        self.last_owner[page] = name, len(run.pages) - 1

    def _pair(self, command: c.Pair, swa_slots: list[int]) -> None:
        self._check_whole_pages(swa_slots, self.demand(command)[1])
        for first_slot in swa_slots[:: self.page_size]:
            self.swa.take(first_slot // self.page_size)
        slots = self.slots(command.span)
        self.mapping[slots] = swa_slots[command.offset : command.offset + len(slots)]

    def _free(self, command: c.AnyFree) -> None:
        size, variant = self.page_size, self.geometry.variant
        pages = set(self.pages(*command.spans))
        deferred = PENDING_REPEATABLE if command.shape is c.Shape.SET else PENDING
        new_state = deferred if self.in_group else FREE
        if self.geometry.hybrid and command.side is not c.Side.FULL:
            for page in pages:
                self.swa.put(self.peer_pages(page), new_state)
                self.mapping[page * size : (page + 1) * size] = 0
        # The all-SWA variant's one pool is its SWA side: a full-only free would free twice.
        if command.side is not (c.Side.FULL if variant is Variant.PURE_SWA else c.Side.SWA):
            self.full.put(pages, new_state)

    def _check_whole_pages(self, slots: list[int], page_count: int) -> list[int]:
        size = self.page_size
        expected = [first // size * size + i for first in slots[::size] for i in range(size)]
        if slots != expected or len(slots) != page_count * size:
            raise properties.AllocLayout([("slots", f"{page_count} whole pages", slots)])
        return slots

    def check_mapping_size(self, mapping: NDArray[np.int64]) -> None:
        if len(mapping) != len(self.mapping):
            raise properties.MappingReplaced([("entries", len(self.mapping), len(mapping))])

    def _entry(self, slot: int) -> Subject:
        page, offset = divmod(int(slot), self.page_size)
        if page not in self.last_owner:
            return Subject(f"mapping[{slot}]", entry=int(slot))
        name, index = self.last_owner[page]
        owner = subjects.position(name, index * self.page_size + offset)
        return owner.peer().reworded(f"mapping[{slot}], {{}}", entry=int(slot))


def _slots(result: Result) -> list[int]:
    if not isinstance(result, Sequence):
        raise properties.AllocLayout([("result", "slots", result)])
    return list(result)
