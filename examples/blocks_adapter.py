"""Both layers of the engine in `blocks.py`. From here: kvcheck run blocks_adapter:Blocks"""

from blocks import BlockManager, BlockPool, OutOfBlocks
from kvcheck.protocol import Allocator, Cache, CachedRun, Engine, Pools, Row


class PoolAdapter(Allocator):
    def __init__(self, pool):
        self.pool = pool

    def pools(self):
        return Pools(self.pool.spare, self.pool.window_spare, self.pool.twin)

    def alloc(self, page_count):
        try:
            return self.pool.take(page_count)
        except OutOfBlocks:
            return None

    def free(self, pages):
        self.pool.give_back(pages)

    def free_swa(self, pages):
        self.pool.drop_window(pages)

    free_full = free


class ManagerAdapter(Cache):
    def __init__(self, manager):
        self.manager = manager

    def pools(self):
        return PoolAdapter(self.manager.pool).pools()

    def rows(self):
        size, sequences = self.manager.block_size, self.manager.sequences
        return {name: Row(s.blocks, s.computed, s.shared * size) for name, s in sequences.items()}

    def cached(self):
        for key, entry in self.manager.index.items():
            yield CachedRun(key, [entry.block], locked=entry.users > 0, swa_locked=entry.users > 0)

    def admit(self, request, prompt):
        self.manager.open(request, prompt)

    def prefill(self, batch):
        try:
            self.manager.step(dict(batch))
        except OutOfBlocks:
            return False
        return True

    def decode(self, batch):
        granted = self.prefill([(request, 1) for request, _ in batch])
        for request, token in batch if granted else ():
            self.manager.sequences[request].tokens.append(token)
        return granted

    def finish(self, request):
        self.manager.close(request)

    abort = retract = finish

    def evict(self, full_tokens, swa_tokens):
        self.manager.shrink(-(-max(full_tokens, swa_tokens) // self.manager.block_size))


class Blocks(Engine):
    def allocator(self, spec):
        if spec.variant == "hybrid":
            return PoolAdapter(BlockPool(spec.pages, spec.swa_pages))
        return None

    def cache(self, spec):
        adapter = self.allocator(spec)
        return adapter and ManagerAdapter(BlockManager(adapter.pool, spec.page_size))
