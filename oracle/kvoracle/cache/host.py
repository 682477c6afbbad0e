"""The host tier: a second table of prefixes over pools of its own, and the copies in flight.

A copy reads its source from start to acknowledgement, and owns the pages that it writes. Those hold
the source's data only once it has arrived. What a cache with one tree for both tiers may do besides
is listed at `CacheSnapshot.one_tree`.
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
        self._promised: dict[str, dict[bytes, bool]] = {}  # Keys, and whether each is to be live.
        self._write_backs: set[str] = set()

    def begin(self, command: Command, after: CacheSnapshot) -> None:
        """End and start copies, before either tier is judged."""
        assert after.host is not None
        device, host = self._states
        device.one_tree = host.one_tree = after.host.one_tree
        self._before, old, new = (device.table, host.table), device.copies, after.copies
        self._could_copy = self._has_need_and_room(command)
        self.ended = {name: copy for name, copy in old.items() if name not in new}
        named = {command.copy} if isinstance(command, c.OnCopy) else set()
        if (
            named & old.keys() & new.keys()
            or any(old[name][:4] != new[name][:4] for name in old.keys() & new.keys())
            or ((old.keys() ^ new.keys()) - named and not device.one_tree)
        ):
            raise properties.CopyMalformed([("copies in flight", old, new)])
        for name, copy in self.ended.items():
            self._data[copy.to_host].put(*copy.target, self._cargo.pop(name))
        for copy in after.host.awaited:
            self._data[copy.to_host].put(*copy.target, self._load(copy))
        for name, copy in new.items():
            if name not in old:
                self._cargo[name], self._promised[name] = self._load(copy), self._promise(copy)
            self._data[copy.to_host].put(
                *copy.target, self._cargo[name] if copy.arrived else [0, 0]
            )
        device.copies = host.copies = dict(new)

    def judge(self, command: Command, after: CacheSnapshot) -> Iterator[Violation]:
        """After the device has been judged. Yields the waste."""
        assert after.host is not None
        device, host = self._states
        host.shared = device.table if host.one_tree else {}
        host.table = prefixes.read_table(host, after.host)
        judge_ownership(host, after.host)
        prefixes.judge_locks(host, command, self._before[True], bool(self.ended))
        self._data[True].forget_freed()
        for name, copy in device.copies.items():
            now = self._data[not copy.to_host].get(*copy.source)
            if any((a != b).any() for a, b in zip(now, self._cargo[name], strict=True)):
                raise properties.DataWrong([(f"the source of copy {name}", "kept", "freed")])
        # The host's table is judged by what is on its way there, which no copy may read yet.
        moving = {n: x for n, x in device.copies.items() if x.to_host and not x.arrived}
        for name, copy in moving.items():
            self._data[True].put(*copy.target, self._cargo[name])
        self._data[True].judge_cache()
        for copy in moving.values():
            self._data[True].put(*copy.target, [0, 0])
        prefixes.judge_sizes(host, after.host)
        if isinstance(command, c.EvictHost | c.Flush):
            prefixes.judge_eviction(host, command, self._before[True])
        if lost := list(self._lost(command)):
            raise properties.DataLost((describe(key), due, now) for key, due, now in lost)
        yield from self._waste(command)

    def _load(self, copy: Copy) -> list[Tags]:
        size = self._states[0].page_size
        for read, written in zip(copy.source, copy.target, strict=True):
            pages = [first // size * size + i for first in written[::size] for i in range(size)]
            if len(read) != len(written) or written != pages:
                raise properties.CopyMalformed([("a copy", "whole pages, one to one", copy)])
        return self._data[not copy.to_host].get(*copy.source)

    def _promise(self, copy: Copy) -> dict[bytes, bool]:
        source = self._states[not copy.to_host]
        promised: dict[bytes, bool] = {}
        for prefix in copy.prefixes:
            window = source.window_keys(prefix, end := source.end_of(prefix))
            promised |= {k: k in window and source.is_live(k) for k in source.path(prefix, end)}
        # One tree backs up what it likes, and has that in the host's table from the start.
        return {} if source.one_tree and copy.to_host else promised

    def _lost(self, command: Command) -> Iterator[tuple[bytes, str, str]]:
        device, host = self._states
        for name, copy in self.ended.items():
            target = self._states[copy.to_host]
            for key, live in self._promised.pop(name).items():
                if key not in target.table or (live and not target.is_live(key)):
                    yield key, "cached by the copy", "absent, or a tombstone"
        may_drop = device.one_tree and isinstance(command, c.WriteBack) and not self._could_copy
        if isinstance(command, c.Acknowledge | c.WriteBack) and not may_drop:
            for key in sorted(self._before[False].keys() - device.table.keys() - host.table.keys()):
                yield key, "on the device or the host", "on neither"
        refused = isinstance(command, c.BackUp | c.LoadBack) and command.copy not in device.copies
        if isinstance(command, c.Acknowledge) if device.one_tree else refused:
            for tier, before in zip(self._states, self._before, strict=True):
                for key, page in before.items():
                    if key not in tier.table or tier.is_live(key) != page.live:
                        yield key, "kept", "evicted"

    def _has_need_and_room(self, command: Command) -> bool:
        device, host = self._states
        if isinstance(command, c.WriteBack):  # For whichever it chooses.
            leaves = [key for key in device.table if device.is_idle_leaf(key)]
            room = (host.has_room_for(key, device.end_of(key), device) for key in leaves)
            return bool(leaves) and all(room)
        if not isinstance(command, c.BackUp | c.LoadBack):
            return False
        to_host, tokens = isinstance(command, c.BackUp), c.spell(command.tokens)
        source, target = self._states[not to_host], self._states[to_host]
        length = source.longest_match(tokens, spare=not to_host)
        needed = not target.is_valid_match(tokens, length)
        if not to_host:
            needed = length > target.longest_match(tokens)
        return needed and target.has_room_for(tokens, length, source)

    def _waste(self, command: Command) -> Iterator[Violation]:
        device = self._states[0]
        writes_back = isinstance(command, c.WriteBack)
        if isinstance(command, c.StartCopy) and command.copy in device.copies:
            self._write_backs |= {command.copy} if writes_back else set()
        elif self._could_copy and not (writes_back and self._before[False].keys() - device.table):
            yield properties.RefusalNeedless([("a copy with need and room", "started", "refused")])
        for name in self._write_backs & self.ended.keys():
            self._write_backs.remove(name)
            for key in filter(device.is_idle_leaf, self.ended[name].prefixes):
                yield properties.RefusalNeedless(
                    [(describe(key), "demoted", "still on the device")]
                )
