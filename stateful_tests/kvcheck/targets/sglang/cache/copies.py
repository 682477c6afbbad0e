"""Lists SGLang's copies as the oracle knows them, by the slots that its copy kernels were given."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from kvcheck.sync.emulated.streams import Event, Stream, complete
from kvcheck.targets.sglang.cache import trees
from kvcheck.targets.sglang.host_pools import FULL, SWA, Transfer, host_slots
from kvoracle.cache.snapshot import Copy


class _Flight(NamedTuple):
    copy: Copy
    transfers: Sequence[Transfer] = ()
    finish: Event | None = None  # None until it has been submitted.


class Copies:
    """A copy is in flight until SGLang has acknowledged it and its data has really arrived."""

    def __init__(self, tree: Any, compute: Stream, log: list[Transfer]) -> None:
        self._tree, self._log = tree, log
        self._controller = tree.cache_controller
        self._compute = compute
        self._flights: dict[Hashable, _Flight] = {}  # By SGLang's own record of each.
        self._names: dict[Hashable, str] = {}
        self.next_load = ""  # The name that the command gave it.

    def complete(self, name: str) -> None:
        """Lets that copy finish, with all earlier work that it waits for."""
        for key, flight in self._flights.items():
            if self._names[key] == name and flight.finish:
                complete(flight.finish.behind)

    def read(self) -> tuple[dict[str, Copy], list[Copy]]:
        """Those in flight, and those that began and ended since the last reading."""
        fresh, self._log[:] = list(self._log), []
        listed = dict(self._listed(fresh))
        awaited = [_copy_of([transfer]) for transfer in fresh if self._has_arrived([transfer])]
        known = self._flights | {t: _Flight(_copy_of([t]), [t]) for t in fresh} | listed
        self._flights = {
            key: flight
            for key, flight in known.items()
            if key in listed or not self._has_arrived(flight.transfers)
        }
        in_flight = {}
        for key, (copy, transfers, _) in self._flights.items():
            if key not in self._names:
                # Avoid the name of a copy that has just ended, or the oracle would confuse them.
                spare = (f"copy{n}" for n in count(1) if f"copy{n}" not in self._names.values())
                self._names[key] = next(spare) if copy.to_host else self.next_load
            arrived = bool(transfers) and self._has_arrived(transfers)
            in_flight[self._names[key]] = copy._replace(arrived=arrived)
        self._names = {key: self._names[key] for key in self._flights}
        return in_flight, awaited

    def _listed(self, fresh: list[Transfer]) -> Iterator[tuple[Hashable, _Flight]]:
        """What SGLang's queues hold. Their transfers are taken out of `fresh`."""
        controller = self._controller
        for to_host, acks in (True, controller.ack_write_queue), (False, controller.ack_load_queue):
            for ack in acks:
                finish = ack.finish_event
                own = [t for t in fresh if t.to_host == to_host and t in finish.behind]
                fresh[:] = [transfer for transfer in fresh if transfer not in own]
                if (flight := self._flights.get(finish)) is None:
                    copy = _copy_of(own)._replace(to_host=to_host)
                    flight = _Flight(self._of_nodes(copy, ack.node_ids), own, finish)
                yield finish, flight
        # Inside a free group, a backup waits to be merged with the batch's others.
        for node in getattr(self._tree, "queued_backups", ()):
            yield node, _Flight(self._of_nodes(_copy_of([]), [node]))
        for operation in controller.write_queue:
            parts = operation, *(operation.pool_transfers or ())
            planned = [self._planned(part, FULL if part is operation else SWA) for part in parts]
            yield operation, _Flight(self._of_nodes(_copy_of(planned), operation.node_ids))

    def _planned(self, part: Any, pool: str) -> Transfer:
        on_host = host_slots(part.host_indices, self._tree.page_size)
        slots = on_host.tolist(), part.device_indices.tolist()
        return Transfer(True, pool, *slots, may_be_awaited=False)

    def _of_nodes(self, copy: Copy, node_ids: Iterable[int]) -> Copy:
        nodes = map(self._tree.tree_core.node_by_id, node_ids)
        return copy._replace(prefixes=tuple(map(trees.prefix_of, nodes)))

    def _has_arrived(self, transfers: Iterable[Transfer]) -> bool:
        """Whether each transfer is done, or the compute stream already waits for it."""
        return all(t.done or t in self._compute.unfinished() for t in transfers)


def _copy_of(transfers: Sequence[Transfer]) -> Copy:
    host: tuple[list[int], list[int]] = [], []
    device: tuple[list[int], list[int]] = [], []
    for transfer in transfers:
        host[transfer.pool == SWA].extend(transfer.host_slots)
        device[transfer.pool == SWA].extend(transfer.device_slots)
    if all(transfer.to_host for transfer in transfers):
        return Copy(True, (), device, host)
    return Copy(False, (), host, device)
