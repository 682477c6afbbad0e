"""Installs kvpool's allocator as a server would, and tries what it must refuse.

python stateful_tests/direct/drop_in.py sglang==1.0.1
"""

import sys
from types import SimpleNamespace

import torch

from kvcheck.targets.sglang import loader, source

release = loader.load(source.locate(sys.argv[1]))
own = release.module("srt.mem_cache.allocator.swa").SWATokenToKVPoolAllocator
builder = release.module("srt.mem_cache.kv_cache_configurator")

import kvpool.sglang  # noqa: E402

kvpool.sglang.install()


def build(need_sort=False, ring=None):
    storage = SimpleNamespace(swa_req_ring_size=ring, register_mapping=lambda mapping: None)
    return builder.SWATokenToKVPoolAllocator(
        18, 9, page_size=4, dtype=torch.float16, device="cpu", kvcache=storage, need_sort=need_sort
    )


pool = build()
pool.free(torch.empty(0))
print(type(pool).__module__, isinstance(pool, own), pool.size_full, pool.size_swa)
print(pool.swa_attn_allocator.get_all_free_pages().tolist())
for attempt in (
    lambda: build(need_sort=True),
    lambda: build(ring=8),
    lambda: pool.resize(None),
    lambda: pool.alloc_decode(None, None, None, req_to_token_write=()),
):
    try:
        attempt()
    except NotImplementedError as error:
        print(error)
