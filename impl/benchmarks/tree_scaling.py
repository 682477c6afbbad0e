"""Shows that match, insert and evict cost by the tokens they touch, not by the size of the tree.

    PYTHONPATH=impl python impl/benchmarks/tree_scaling.py

Two caches differ only in how many prefixes they hold. Rounds alternate between them, so that both
see the same machine. Each round leaves its cache about as full as it found it.
"""

import argparse
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import torch

from kvpool import HybridAllocator, RadixCache, Request

PAGE_SIZE = 4
WINDOW = 8
STEM_LENGTH = 8
PROMPT_LENGTH = 24
OWN_LENGTH = PROMPT_LENGTH - STEM_LENGTH
PREFIXES_PER_STEM = 10
BATCH_SIZE = 200
OPERATIONS = ("match", "admit", "insert", "evict", "evict SWA")
GOAL = 1.5


class Workload:
    """A cache of `prefix_count` prompts, each a shared stem and an ending of its own."""

    def __init__(self, prefix_count: int, pool_size: int, device: str) -> None:
        allocator = HybridAllocator(pool_size, pool_size, PAGE_SIZE, device, check_level="off")
        self.cache = RadixCache(allocator, row_count=BATCH_SIZE, row_length=64, window=WINDOW)
        self.seconds: dict[str, list[float]] = {name: [] for name in OPERATIONS}
        self._random = random.Random(0)
        self._stems = [self._tokens(STEM_LENGTH) for _ in range(prefix_count // PREFIXES_PER_STEM)]
        self._prompts: deque[list[int]] = deque(maxlen=prefix_count)
        for _ in range(prefix_count // BATCH_SIZE):
            for request in self._prefill_new():
                self.cache.finish(request)

    def run_round(self) -> None:
        cache = self.cache
        # Lookups range over the whole tree, so that the large one gets no help from CPU caches.
        self._time("match", [partial(cache.match_length, prompt) for prompt in self._hits()])
        self._time("admit", [partial(self._admit_and_abort, prompt) for prompt in self._hits()])
        self._time("insert", [partial(cache.finish, request) for request in self._prefill_new()])
        self._time("evict SWA", [partial(cache.evict, swa_tokens=1)] * (BATCH_SIZE // 10))
        self._time("evict", [partial(cache.evict, OWN_LENGTH)] * (BATCH_SIZE * 9 // 10))

    def mean_match_length(self) -> float:
        return statistics.mean(map(self.cache.match_length, self._hits()))

    def _time(self, name: str, calls: list[Callable[[], object]]) -> None:
        start = time.thread_time()
        for call in calls:
            call()
        self.seconds[name].append((time.thread_time() - start) / len(calls))

    def _admit_and_abort(self, prompt: list[int]) -> None:
        self.cache.abort(self.cache.admit(prompt))

    def _hits(self) -> list[list[int]]:
        return [[*prompt, 0] for prompt in self._random.choices(self._prompts, k=BATCH_SIZE)]

    def _prefill_new(self) -> list[Request]:
        stems = self._random.choices(self._stems, k=BATCH_SIZE)
        prompts = [stem + self._tokens(OWN_LENGTH) for stem in stems]
        self._prompts += prompts
        requests = [self.cache.admit(prompt) for prompt in prompts]
        if self.cache.prefill(requests) is None:
            raise RuntimeError("the benchmark's pools are too small")
        return requests

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(50_000), k=count)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the radix cache at two sizes of tree.")
    parser.add_argument("--small", type=int, default=10_000, help="prefixes in the small tree")
    parser.add_argument("--large", type=int, default=100_000, help="prefixes in the large tree")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if not BATCH_SIZE <= options.small <= options.large or options.rounds < 1:
        parser.error(f"need {BATCH_SIZE} <= --small <= --large, and at least 1 round")
    torch.set_num_threads(1)

    pool_size = (options.large + (options.rounds + 1) * BATCH_SIZE) * PROMPT_LENGTH
    workloads = [Workload(n, pool_size, options.device) for n in (options.small, options.large)]
    for _ in range(options.rounds):
        for workload in workloads:
            workload.run_round()

    print(f"Median CPU time a call in microseconds, by prefixes cached. Goal: ratio <= {GOAL}")
    print(f"{'':<10}{options.small:>10,}{options.large:>10,}{'ratio':>8}")
    for name in OPERATIONS:
        small, large = (statistics.median(w.seconds[name]) * 1e6 for w in workloads)
        print(f"{name:<10}{small:>10.1f}{large:>10.1f}{large / small:>8.2f}")
    for workload in workloads:
        print(
            f"At the end: {workload.cache.sizes().evictable.full:,} tokens cached, "
            f"mean match {workload.mean_match_length():.1f} of {PROMPT_LENGTH}"
        )


if __name__ == "__main__":
    main()
