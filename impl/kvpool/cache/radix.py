"""The cache that shares prefixes through a radix tree."""

from collections.abc import Iterator

import torch

from kvpool.arguments import as_flag
from kvpool.base import Allocator
from kvpool.cache.actions import Actions
from kvpool.cache.base import Cache
from kvpool.cache.host import HostTier, Tier
from kvpool.cache.insert import insert
from kvpool.cache.keys import Keys
from kvpool.cache.lock import Lock
from kvpool.cache.node import Node
from kvpool.cache.pools import Pools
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

    def __init__(
        self,
        allocator: Allocator,
        *,
        row_count: int,
        row_length: int,
        window: int | None = None,
        eviction_interval: int = 128,
        overlap: bool = False,
        bigram: bool = False,
        host: Allocator | None = None,
    ) -> None:
        self._keys = Keys(bigram=as_flag("bigram", bigram))
        super().__init__(
            allocator,
            row_count=row_count,
            row_length=row_length,
            window=window,
            eviction_interval=eviction_interval,
            overlap=overlap,
        )
        self._host = None if host is None else self._new_host_tier(host)

    @property
    def host(self) -> HostTier:
        if self._host is None:
            raise RuntimeError("this cache has no host tier: build it with host=")
        return self._host

    def flush(self) -> None:
        if self._host and (copy_count := len(self._host.copies)):
            raise RuntimeError(f"cannot flush with {copy_count} copies in flight")
        super().flush()
        if self._host:
            self._host.evict(*self._host.sizes().evictable)

    def _margin(self, window: int) -> int:
        # An insert ends at its key's last page boundary, and must have a whole window behind that.
        return window + -window % self.allocator.page_size + self._keys.shortfall

    def _prompt_frontier(self, length: int) -> int:
        # The same prompt again is matched without its last token, and needs a window behind that.
        return length - 1

    def _new_prefixes(self, window: int) -> Prefixes:
        no_slots = self._rows.table[0, :0]
        tree_window = window if self._pools.hybrid else 0
        self._tree = Tree(self.allocator.page_size, tree_window, self._actions, no_slots)
        return TreePrefixes(self._tree, self._rows, self._keys)

    def _new_host_tier(self, host: Allocator) -> HostTier:
        pools, page_size = Pools(host), self.allocator.page_size
        if host is self.allocator or host.device.type != "cpu" or host.page_size != page_size:
            raise ValueError(
                f"host must be a second allocator, on the CPU, of page size {page_size}"
            )
        if pools.all_swa or pools.hybrid != self._pools.hybrid:
            raise ValueError("host must be a HybridAllocator for a hybrid, or else a PoolAllocator")
        no_slots = torch.empty(0, dtype=torch.int32, device=host.device)
        tree = Tree(page_size, self._tree.window, Actions(host), no_slots)
        device_tier = Tier(self._tree, self._pools, self.allocator)
        return HostTier(device_tier, Tier(tree, pools, host), self._keys)


class TreePrefixes(Prefixes):
    """Each running request has a lock, whose node ends at the request's protected length."""

    def __init__(self, tree: Tree, rows: Rows, keys: Keys) -> None:
        self._tree = tree
        self._keys = keys
        self._rows = rows
        self._locks: dict[Request, Lock] = {}

    def match_length(self, prompt: Tokens) -> int:
        self.check(prompt)
        return self._match(prompt)[1]

    def check(self, tokens: Tokens) -> None:
        self._keys.check(tokens)

    def attach(self, request: Request) -> None:
        tree = self._tree
        node = tree.cut(*self._match(request.tokens))
        self._rows.write(request, 0, [held.slots for held in reversed(tree.path(node))])
        lock = self._locks[request] = Lock(tree)
        lock.move_to(node)
        request.protected = node.end

    def adopt(self, request: Request, *, keeps_running: bool) -> None:
        lock, end = self._locks[request], self._insert_end(request)
        row = self._rows.view(request, 0, end)
        keys = self._keys.of(request.tokens)
        inserted = insert(self._tree, lock.node, keys, row, request.own_stretches(end))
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
        return self._tree.evictable()

    def protected(self) -> PerPool:
        return self._tree.protected()

    def runs(self, along: "Tokens | None") -> Iterator[CachedRun]:
        if along is not None:
            self._keys.check(along)
        return self._tree.runs(self._keys, along)

    def tokens_held(self, request: Request) -> int:
        return request.protected and request.protected + self._keys.shortfall

    def _match(self, prompt: Tokens) -> tuple[Node, int]:
        keys = self._keys.of(prompt)
        # The last token is always computed, for its logits.
        return self._tree.match(keys, len(keys) - 1)

    def _insert_end(self, request: Request) -> int:
        if not self._tree.window and request.floor > request.hole_start:
            # With one pool there are no tombstones: the hole's slots may be another request's.
            return request.hole_start
        key_count = max(request.protected, request.committed - self._keys.shortfall)
        return key_count - key_count % self._tree.page_size
