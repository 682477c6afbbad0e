"""A tiny attention stack served through kvpool gives the outputs of dense attention with no cache.

K and V live in paged buffers, and attention finds them through the row table and the mapping alone.
"""

import random
from collections import Counter, deque

import pytest
import torch

from kvcheck.sync import SyncWatch
from kvpool import ChunkCache, HybridAllocator, RadixCache

WIDTH = 8
VOCABULARY = 5
SLIDING_LAYERS = (False, True, True, False)
ROW_LENGTH = 64
CHUNK = 7


class Model:
    def __init__(self, window, device):
        generator = torch.Generator().manual_seed(0)

        def weights(*shape):
            return torch.randn(*shape, generator=generator, dtype=torch.float64).to(device)

        self.window = window
        self.device = device
        self.token_vectors = weights(VOCABULARY, WIDTH)
        self.position_vectors = weights(ROW_LENGTH, WIDTH)
        self.projections = weights(len(SLIDING_LAYERS), 3, WIDTH, WIDTH) / WIDTH**0.5

    def embed(self, tokens, start):
        return self.token_vectors[list(tokens)] + self.position_vectors[start : start + len(tokens)]

    def dense(self, tokens):
        """The reference, which shares no attention code with the paged path."""
        x = self.embed(tokens, 0)
        causal = torch.ones(len(tokens), len(tokens), dtype=torch.bool, device=self.device).tril()
        for projection, sliding in zip(self.projections, SLIDING_LAYERS, strict=True):
            mask = causal.triu(1 - self.window) if sliding else causal
            x = x + torch.nn.functional.scaled_dot_product_attention(*x @ projection, mask)
        return x


class PagedModel:
    def __init__(self, model, cache):
        self.model = model
        self.cache = cache
        allocator = cache.allocator
        # Reading a slot that was never written, such as a missing peer's, spoils the output.
        self.buffers = [
            torch.full(
                (
                    2,
                    (allocator.size_swa if sliding else allocator.size) + allocator.page_size,
                    WIDTH,
                ),
                torch.nan,
                dtype=torch.float64,
                device=model.device,
            )
            for sliding in SLIDING_LAYERS
        ]

    def forward(self, request, slots):
        """Compute the request's last positions, writing their K and V to `slots`."""
        model, end = self.model, request.committed
        start = end - len(slots)
        translate = self.cache.allocator.translate_loc_from_full_to_swa
        x = model.embed(request.tokens[start:end], start)
        for projection, sliding, buffer in zip(
            model.projections, SLIDING_LAYERS, self.buffers, strict=True
        ):
            reach = model.window if sliding else ROW_LENGTH
            first = max(0, start + 1 - reach)
            context = self.cache.row_table[request.row, first:end]
            projected = x @ projection
            buffer[:, translate(slots) if sliding else slots] = projected[1:]
            keys, values = buffer[:, translate(context) if sliding else context]
            positions = torch.arange(first, end, device=model.device)
            distance = positions[start - first :, None] - positions
            scores = projected[0] @ keys.T / WIDTH**0.5
            scores.masked_fill_((distance < 0) | (distance >= reach), -torch.inf)
            x = x + scores.softmax(-1) @ values
        return x


class Server:
    """Chunked prefill, then batched decode of given tokens. A refusal retracts the newest."""

    def __init__(self, cache, paged, texts):
        self.cache = cache
        self.paged = paged
        self.waiting = deque((text, text[:prompt_length]) for text, prompt_length in texts)
        self.running = {}
        self.outputs = []
        self.seen = Counter()

    def run(self):
        for _ in range(2000):
            if not self.waiting and not self.running:
                return
            if self.waiting and self.cache.free_row_count:
                text, prompt = self.waiting.popleft()
                request = self.cache.admit(prompt)
                self.running[request] = text
                self.seen["sharing"] += request.matched > 0
            for phase in (self.prefill, self.decode):
                while not phase():  # At once, or a newcomer could crowd the others out for ever.
                    pass
            self.retire()
        raise AssertionError("the server makes no progress")

    def prefill(self):
        batch = [request for request in self.running if request.prompt_left]
        counts = [min(CHUNK, request.prompt_left) for request in batch]
        if batch and not self.step(self.cache.prefill, batch, counts, counts):
            return False
        self.seen["chunking"] += any(request.prompt_left for request in batch)
        for request in batch:
            self.cache.checkpoint(request)
        return True

    def decode(self):
        batch = [request for request in self.running if not request.prompt_left]
        tokens = [self.running[request][request.committed] for request in batch]
        floors = [request.floor for request in batch]
        if batch and not self.step(self.cache.decode, batch, tokens, [1] * len(batch)):
            return False
        self.seen["window eviction"] += floors != [request.floor for request in batch]
        return True

    def step(self, allocate, batch, arguments, counts):
        cached, live = self.cached_token_counts()
        slots = allocate(batch, arguments)
        if slots is None:
            newest, text = self.running.popitem()
            self.waiting.appendleft((text, self.cache.retract(newest)))
            self.seen["retraction"] += 1
            return False
        cached_now, live_now = self.cached_token_counts()
        self.seen["cache eviction"] += cached_now < cached
        self.seen["tombstoning"] += live - live_now > cached - cached_now
        for request, own_slots in zip(batch, slots.split(counts), strict=True):
            self.compute(request, own_slots)
        return True

    def compute(self, request, slots):
        output = self.paged.forward(request, slots)
        self.outputs.append((self.running[request], request.committed, output))

    def retire(self):
        self.cache.allocator.free_group_begin()
        for request, text in list(self.running.items()):
            if request.committed == len(text):
                del self.running[request]
                self.cache.finish(request)
            elif not request.prompt_left and self.cache.can_unlock_swa(request):
                self.cache.unlock_swa(request)
        self.cache.allocator.free_group_end()

    def cached_token_counts(self):
        sizes = self.cache.sizes()
        return [sum(pair) for pair in zip(sizes.evictable, sizes.protected, strict=True)]


def conversations(count):
    """Texts with their prompt lengths. Most go on from part of an earlier text."""
    draw = random.Random(1)
    texts = []
    for _ in range(count):
        earlier = draw.choice(texts[-4:])[0] if texts and draw.random() < 0.8 else ()
        prompt = earlier[: draw.randint(10, 26)]
        prompt += tuple(draw.choices(range(VOCABULARY), k=draw.randint(1, 12)))
        output = tuple(draw.choices(range(VOCABULARY), k=draw.randint(2, 16)))
        texts.append((prompt + output, len(prompt)))
    return texts


def build(kind, page_size, window, device):
    size, size_swa = (slots + -slots % page_size for slots in (96, 16 + 2 * window + 2 * page_size))
    allocator = HybridAllocator(size, size_swa, page_size, device, check_level="strict")
    return kind(allocator, row_count=4, row_length=ROW_LENGTH, window=window, eviction_interval=2)


def serve(cache, window, device):
    """Return what happened, and how many steps gave other outputs than dense attention."""
    model, texts = Model(window, device), conversations(30)
    server = Server(cache, PagedModel(model, cache), texts)
    server.run()
    dense = {text: model.dense(text) for text, _ in texts}
    assert {text for text, end, _ in server.outputs if end == len(text)} == set(dense)
    wrong_count = sum(
        not torch.allclose(output, dense[text][end - len(output) : end], rtol=0, atol=1e-9)
        for text, end, output in server.outputs
    )
    return {event for event, count in server.seen.items() if count}, wrong_count


@pytest.mark.parametrize(("page_size", "window"), [(1, 5), (4, 6), (4, 4), (5, 3)])
@pytest.mark.parametrize("kind", [RadixCache, ChunkCache])
def test_outputs_equal_dense_attention(kind, page_size, window, device):
    cache = build(kind, page_size, window, device)
    seen, wrong_count = serve(cache, window, device)
    assert wrong_count == 0
    assert seen >= {"chunking", "window eviction", "retraction"}
    if kind is RadixCache:
        assert seen >= {"sharing", "tombstoning", "cache eviction"}
    cache.flush()
    assert cache.sizes().available == (cache.allocator.size, cache.allocator.size_swa)


def test_a_cache_that_frees_peers_too_soon_gives_other_outputs(device):
    _, wrong_count = serve(build(ChunkCache, 1, 4, device), 6, device)
    assert wrong_count > 0


def test_a_cache_that_shares_the_wrong_prefix_gives_other_outputs(device, monkeypatch):
    def trust_the_first_page(key, tokens, start, end, page_size):
        return min(len(key), end - start) // page_size * page_size

    monkeypatch.setattr("kvpool.cache.tree.common_length", trust_the_first_page)
    _, wrong_count = serve(build(RadixCache, 1, 5, device), 5, device)
    assert wrong_count > 0


class ServerWithoutModel(Server):
    def compute(self, request, slots):
        pass


@pytest.mark.parametrize("page_size", [1, 4])
def test_serving_never_waits_for_the_device(page_size, device):
    with SyncWatch(emulate=device == "cpu") as watch:
        cache = build(RadixCache, page_size, 6, "cuda")
        watch.syncs.clear()
        ServerWithoutModel(cache, None, conversations(15)).run()
    assert not watch.syncs
    assert cache.allocator.settle_count == 0
