"""The host tier: a second table of prefixes over pools of its own, and the copies in flight.

A copy reads its source from start to acknowledgement, and owns the pages that it writes. Only then
do those hold the source's data, and may be cached.
"""

from collections.abc import Iterator

from kvoracle import properties
from kvoracle.cache import commands as c
from kvoracle.cache import prefixes
from kvoracle.cache.data import Data, Tags
from kvoracle.cache.ownership import judge_ownership
from kvoracle.cache.snapshot import CacheSnapshot, Copy
from kvoracle.cache.state import CacheState, describe
from kvoracle.commands import Command
from kvoracle.properties import Violation


class HostTier:
    def __init__(self, device: CacheState, device_data: Data) -> None:
        assert device.host is not None
        self._states = device, device.host  # Indexed by `to_host`, these give a copy's target.
        self._data = device_data, Data(device.host)
        self._cargo: dict[str, list[Tags]] = {}
        self._promised: dict[
            str, list[bytes]
        ] = {}  # The window's pages that were live at the start.

    def begin(self, command: Command, after: CacheSnapshot) -> list[Violation]:
        """Start or land a copy, before either tier is judged. Returns the waste."""
        device, host = self._states
        self._before, copies = (device.table, host.table), dict(device.copies)
        waste: list[Violation] = []
        if isinstance(command, c.Acknowledge):
            self._landed = copy = copies.pop(command.copy)
            self._data[copy.to_host].put(*copy.target, self._cargo.pop(command.copy))
        elif isinstance(command, c.StartCopy) and command.copy in after.copies:
            copies[command.copy] = self._start(command.copy, after.copies[command.copy])
        elif isinstance(command, c.BackUp | c.LoadBack):
            waste += self._refusal_waste(command)
        if after.copies != copies:
            raise properties.CopyMalformed([("copies in flight", copies, after.copies)])
        device.copies = host.copies = copies
        return waste

    def judge(self, command: Command, after: CacheSnapshot) -> None:
        """After the device has been judged."""
        assert after.host is not None
        device, host = self._states
        host.table = prefixes.read_table(host, after.host)
        judge_ownership(host, after.host)
        prefixes.judge_locks(host, command, self._before[True])
        self._data[True].forget_freed()
        for name, copy in device.copies.items():
            self._data[copy.to_host].put(*copy.target, [0, 0])
            now = self._data[not copy.to_host].get(*copy.source)
            if any((a != b).any() for a, b in zip(now, self._cargo[name], strict=True)):
                raise properties.DataWrong([(f"the source of copy {name}", "kept", "freed")])
        self._data[True].judge_cache()
        prefixes.judge_sizes(host, after.host)
        if isinstance(command, c.EvictHost | c.Flush):
            prefixes.judge_eviction(host, command, self._before[True])
        if lost := list(self._lost(command)):
            raise properties.DataLost((describe(key), due, now) for key, due, now in lost)

    def _start(self, name: str, copy: Copy) -> Copy:
        source, size = self._states[not copy.to_host], self._states[0].page_size
        for read, written in zip(copy.source, copy.target, strict=True):
            pages = [first // size * size + i for first in written[::size] for i in range(size)]
            if len(read) != len(written) or written != pages:
                raise properties.CopyMalformed([(f"copy {name}", "whole pages, one to one", copy)])
        self._cargo[name] = self._data[not copy.to_host].get(*copy.source)
        window = source.window_keys(copy.prefix, source.end_of(copy.prefix))
        self._promised[name] = [key for key in window if source.is_live(key)]
        return copy

    def _lost(self, command: Command) -> Iterator[tuple[bytes, str, str]]:
        device, host = self._states
        if isinstance(command, c.Acknowledge):
            copy, live = self._landed, self._promised.pop(command.copy)
            target = self._states[copy.to_host]
            for key in target.path(copy.prefix, target.end_of(copy.prefix)):
                if key not in target.table or (key in live and not target.is_live(key)):
                    yield key, "cached by the copy", "absent, or a tombstone"
        if isinstance(command, c.Acknowledge | c.WriteBack):
            for key in sorted(self._before[False].keys() - device.table.keys() - host.table.keys()):
                yield key, "on the device or the host", "on neither"
        elif isinstance(command, c.StartCopy) and command.copy not in device.copies:
            for tier, before in zip(self._states, self._before, strict=True):
                for key, page in before.items():
                    if key not in tier.table or tier.is_live(key) != page.live:
                        yield key, "kept by a refusal", "evicted"

    def _refusal_waste(self, command: c.BackUp | c.LoadBack) -> Iterator[Violation]:
        to_host, tokens = isinstance(command, c.BackUp), c.spell(command.tokens)
        source, target = self._states[not to_host], self._states[to_host]
        length = source.longest_match(tokens, spare=not to_host)
        needed = not target.is_valid_match(tokens, length)
        if not to_host:
            needed = length > target.longest_match(tokens)
        if needed and target.has_room_for(tokens, length):
            yield properties.RefusalNeedless([(f"a copy of {length} tokens", "started", "refused")])
