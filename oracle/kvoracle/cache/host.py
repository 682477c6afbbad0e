"""The host tier is a second table of prefixes, over pools of its own, under the device's rules.

These hold besides:

- Only the copy that a command names starts or ends, and none changes while it is in flight.
- A copy pairs its slots one to one, into whole pages.
- Its source keeps its data until it is acknowledged, and its target then has what it promised.
- A copy that was due and did not start is waste, and so is a page that stays after a write-back.
"""

from collections.abc import Iterator

from kvoracle import properties, subjects
from kvoracle.cache.copies import CopiesInFlight, CopyRecord
from kvoracle.cache.effect import Effect
from kvoracle.cache.snapshot import CacheSnapshot
from kvoracle.cache.state import CacheState, Table
from kvoracle.properties import Violation


def judge_copies(device: CacheState, effect: Effect, after: CacheSnapshot) -> None:
    old, new, size = device.copies, after.copies, device.page_size
    staying, unasked = old.keys() & new.keys(), (old.keys() ^ new.keys()) - {effect.copy}
    if (
        effect.copy in staying
        or any(old[name]._replace(arrived=new[name].arrived) != new[name] for name in staying)
        or (unasked and not device.copy_policy.copies_unasked)
    ):
        raise properties.CopyMalformed([("copies in flight", old, new)])
    for copy in (*after.awaited, *(copy for name, copy in new.items() if name not in old)):
        for read, written in zip(copy.source, copy.target, strict=True):
            pages = [first // size * size + i for first in written[::size] for i in range(size)]
            if len(read) != len(written) or written != pages:
                raise properties.CopyMalformed([("a copy", "whole pages, one to one", copy)])


def judge_data(in_flight: CopiesInFlight) -> None:
    arriving = []
    for name, (copy, tags, *_) in in_flight.cargo.items():
        now = in_flight.source_data(copy).get(*copy.source)
        if any((a != b).any() for a, b in zip(now, tags, strict=True)):
            raise properties.DataWrong([(f"the source of copy {name}", "kept", "freed")])
        if copy.to_host:
            arriving.append((*copy.target, tags))
    # The host's table may already list what is on its way there.
    in_flight.host_data.after_writing(arriving).judge_cache()


def judge_nothing_lost(
    device: CacheState, effect: Effect, ended: list[CopyRecord], before: tuple[Table, Table]
) -> None:
    """`before` has the earlier tables of the device and of the host."""
    host, lost = device.host_tier, []
    for cargo in ended:
        target = host if cargo.copy.to_host else device
        for key, live in cargo.promised.items():
            if key not in target.table or (live and not target.is_live(key)):
                subject = subjects.prefix(key, target.tier)
                lost.append((subject, "cached by the copy", "absent, or a tombstone"))
    if effect.keeps_data:
        for key in sorted(before[0].keys() - device.table.keys() - host.table.keys()):
            lost.append((subjects.prefix(key), "on the device or the host", "on neither"))
    if effect.evicts_nothing:
        for tier, earlier in zip((device, host), before, strict=True):
            for key, page in earlier.items():
                if key not in tier.table or tier.is_live(key) != page.live:
                    lost.append((subjects.prefix(key, tier.tier), "kept", "evicted"))
    if lost:
        raise properties.DataLost(lost)


def judge_waste(
    device: CacheState, effect: Effect, ended: list[CopyRecord], before: Table
) -> Iterator[Violation]:
    demoted_at_once = effect.demotes and before.keys() - device.table
    if effect.copy_is_due and effect.copy not in device.copies and not demoted_at_once:
        yield properties.RefusalNeedless([("a copy with need and room", "started", "refused")])
    for cargo in ended:
        for key in device.idle_leaves(cargo.copy.prefixes if cargo.demotes else ()):
            row = subjects.prefix(key), "demoted", "still on the device"
            yield properties.RefusalNeedless([row])
