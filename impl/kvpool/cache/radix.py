"""The cache that shares prefixes through a radix tree."""

from collections.abc import Iterator

from kvpool.cache.base import Cache
from kvpool.cache.insert import insert
from kvpool.cache.lock import Lock
from kvpool.cache.prefixes import Prefixes
from kvpool.cache.request import Request
from kvpool.cache.results import CachedRun, PerPool
from kvpool.cache.rows import Rows
from kvpool.cache.tokens import Tokens
from kvpool.cache.tree import Tree


class RadixCache(Cache):
    """Keeps what requests computed, by the page, for later ones with the same prefix."""

    # A checkpoint advances the floor. Doing it earlier would cut an all-SWA prefix short.
    _prefill_interval = None

    def _margin(self, window: int) -> int:
        # An insert ends at the last page boundary, and must have a whole window behind that.
        return window + -window % self.allocator.page_size

    def _prompt_frontier(self, length: int) -> int:
        # The same prompt again is matched without its last token, and needs a window behind that.
        return length - 1

    def _new_prefixes(self, window: int) -> Prefixes:
        no_slots = self._rows.table[0, :0]
        tree_window = window if self._pools.hybrid else 0
        tree = Tree(self.allocator.page_size, tree_window, self._actions, no_slots)
        return TreePrefixes(tree, self._rows)


class TreePrefixes(Prefixes):
    """Each running request has a lock, whose node ends at the request's protected length."""

    def __init__(self, tree: Tree, rows: Rows) -> None:
        self._tree = tree
        self._rows = rows
        self._locks: dict[Request, Lock] = {}

    def match_length(self, prompt: Tokens) -> int:
        return self._tree.match(prompt, len(prompt) - 1)[1]

    def attach(self, request: Request) -> None:
        tree = self._tree
        # The last token is always computed, for its logits.
        node = tree.cut(*tree.match(request.tokens, request.prompt_length - 1))
        self._rows.write(request, 0, [held.slots for held in reversed(tree.path(node))])
        lock = self._locks[request] = Lock(tree)
        lock.move_to(node)
        request.protected = node.end

    def adopt(self, request: Request, *, keeps_running: bool) -> None:
        lock, end = self._locks[request], self._insert_end(request)
        row = self._rows.view(request, 0, end)
        inserted = insert(self._tree, lock.node, request.tokens, row, request.own_stretches(end))
        lock.move_to(inserted.last)
        if keeps_running:
            self._tree.actions.drain()
            self._rows.write(request, request.protected, inserted.shared_slots)
        request.protected = end

    def unlock_swa(self, request: Request) -> None:
        self._locks[request].release_swa()

    def sole_peer_count(self, request: Request) -> int:
        return self._locks[request].sole_peer_count()

    def detach(self, request: Request) -> None:
        self._locks.pop(request).release()

    def evict(self, amounts: PerPool) -> PerPool:
        return self._tree.evict(amounts)

    def evictable(self) -> PerPool:
        return PerPool(self._tree.full.evictable, self._tree.swa.evictable)

    def protected(self) -> PerPool:
        return PerPool(self._tree.full.protected, self._tree.swa.protected)

    def runs(self) -> Iterator[CachedRun]:
        tree = self._tree
        for node in tree.nodes():
            full_locked = node.full.lock_count > 0
            swa_locked = node.swa.lock_count > 0 if tree.window else full_locked
            live = tree.is_live(node)
            yield CachedRun(
                node.start, node.key.tolist(), node.slots, live, full_locked, swa_locked
            )

    def _insert_end(self, request: Request) -> int:
        if not self._tree.window and request.floor > request.hole_start:
            # With one pool there are no tombstones: the hole's slots may be another request's.
            return request.hole_start
        return request.committed - request.committed % self._tree.page_size
