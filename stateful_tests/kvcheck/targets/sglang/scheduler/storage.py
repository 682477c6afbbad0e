"""A storage backend behind the host tier, in memory. SGLang loads it as it would a user's own."""

import hashlib
import json
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

from torch import Tensor

from kvcheck.protocol.scheduler import Arrival, Contents
from kvcheck.sync.observer import suspended
from kvcheck.targets.loading import stepped_threads
from kvcheck.targets.sglang.host_pools import host_slots
from kvcheck.targets.sglang.scheduler.device import Device
from kvcheck.targets.sglang.scheduler.modules import Modules, nothing, replace_function

_NAME = "KVCheckStorage"
_LONGEST_DELAY = 3  # In iterations.
_USERS_OF_THREADS = "managers.cache_controller", "mem_cache.hybrid_cache.hybrid_cache_controller"


class Storage:
    """SGLang's storage threads run only in `work`."""

    current: ClassVar["Storage"]

    def __init__(self, device: Device) -> None:
        stepped_threads.restart()
        Storage.current, self._device = self, device
        self._pages: dict[tuple[str, str], Contents] = {}  # By the pool's label and the key.
        self._done, self._waited = Arrival.WHOLE, 0

    @property
    def is_busy(self) -> bool:
        return bool(stepped_threads.ready())

    def tick(self) -> None:
        self._waited = self._waited + 1 if self.is_busy else 0
        if self._waited >= _LONGEST_DELAY:
            self.work(Arrival.WHOLE)

    def work(self, done: Arrival) -> None:
        self._done, self._waited = done, 0
        with suspended():  # They are other threads than the scheduler's.
            stepped_threads.run_all()
        self._done = Arrival.WHOLE

    def has(self, pool: Any, key: str) -> bool:
        return (pool.label, key) in self._pages

    def move(self, is_read: bool, pool: Any, keys: Sequence[str], indices: Tensor) -> list[bool]:
        """Whether each page was read, or written."""
        host, size = self._device.on_host[pool], pool.page_size
        most = {Arrival.NOTHING: 0, Arrival.HALF: len(keys) // (2 if is_read else 1)}.get(
            self._done, len(keys)
        )
        moved = []
        for number, (key, slots) in enumerate(
            zip(keys, host_slots(indices, size).reshape(-1, size), strict=True)
        ):
            moved.append(number < most and (self.has(pool, key) or not is_read))
            if moved[-1] and is_read:
                host[slots] = self._pages[pool.label, key]
            elif moved[-1]:
                self._pages.setdefault((pool.label, key), host[slots])
        return moved


def arguments(modules: Modules) -> dict[str, str]:
    """The server's, to have this backend."""
    config = {"backend_name": _NAME, "class_name": _NAME, "module_path": _register(modules)}
    # By default a prefetch takes 256 tokens, and times out after seconds.
    sizes = {"interface_v1": 1, "prefetch_threshold": 1, "prefetch_timeout_base": 0.2}
    extra = json.dumps(config | sizes)
    return {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config": extra}


class _Backend:
    mem_pool_host: Any
    registered_pools: dict[str, Any]
    result: ClassVar[Callable[..., Any]]
    __init__ = get = set = batch_get = batch_set = nothing

    def exists(self, key: str) -> bool:
        return Storage.current.has(self._main_pool(), key)

    def batch_get_v1(self, keys: list[str], indices: Tensor, extra_info: Any = None) -> list[bool]:
        return Storage.current.move(True, self._main_pool(), keys, indices)

    def batch_set_v1(self, keys: list[str], indices: Tensor, extra_info: Any = None) -> list[bool]:
        return Storage.current.move(False, self._main_pool(), keys, indices)

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {each.name: self._move(True, each) for each in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {each.name: self._move(False, each) for each in transfers}

    def batch_exists_v2(
        self, keys: list[str], transfers: Any = None, extra_info: Any = None
    ) -> Any:
        """The lengths at which every pool has the pages that it needs: all, or the last few."""
        count = next((i for i, key in enumerate(keys) if not self.exists(key)), len(keys))
        lengths, longest = list(range(1, count + 1)), {"kv": count}
        for each in transfers or ():
            has = [Storage.current.has(self.registered_pools[each.name], key) for key in keys]
            needed = count if each.hit_policy == "all_pages" else max(1, len(each.keys or ()))
            own = [n for n in range(1, count + 1) if all(has[max(0, n - needed) : n])]
            lengths, longest[each.name] = [n for n in lengths if n in own], max(own, default=0)
        result = type(self).result(max(lengths, default=0), {k: n for k, n in longest.items() if n})
        result.restorable_prefix_pages = lengths
        return result

    def _move(self, is_read: bool, transfer: Any) -> list[bool]:
        pool, keys, indices = (
            self.registered_pools[transfer.name],
            transfer.keys or [],
            transfer.host_indices,
        )
        if indices is None or len(indices) != len(keys) * pool.page_size:
            return [False] * len(keys)
        return Storage.current.move(is_read, pool, keys, indices)

    def _main_pool(self) -> Any:
        pool = self.mem_pool_host
        return pool.anchor_entry.host_pool if "anchor_entry" in vars(pool) else pool


@cache
def _register(modules: Modules) -> str:
    """Gives the name of the module that has the backend."""
    with suspended():
        base = modules.load("mem_cache.hicache_storage")
        for user in map(modules.load, _USERS_OF_THREADS):
            vars(user).update(threading=stepped_threads.THREADING, Queue=stepped_threads.Queue)
        members = {"result": base.PoolTransferResult}
        vars(base)[_NAME] = type(_NAME, (_Backend, base.HiCacheStorage), members)
        # SGLang compiles its hash from C++ on first use.
        replace_function("ensure_native_hash", nothing, is_in_all_releases=False)
        replace_function("get_native_hash", _hash, is_in_all_releases=False)
    return str(base.__name__)


def _hash(tokens: Any, digest: bytes | None, page_size: int | None = None) -> str | list[str]:
    """Each page's SHA-256 covers the one before. The Rust core has to arrive at the same."""
    units = [unit if isinstance(unit, tuple) else (unit,) for unit in tokens]
    digests = []
    for start in range(0, len(units) or not page_size, size := page_size or len(units) or 1):
        words = array("I", [token for unit in units[start : start + size] for token in unit])
        digest = hashlib.sha256((digest or b"") + words.tobytes()).digest()
        digests.append(digest.hex())
    return digests if page_size else digests[0]
