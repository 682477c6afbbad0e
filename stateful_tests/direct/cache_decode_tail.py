"""Calls SGLang directly, with no oracle: a decode server's SWA tail.

The tail is measured from the prompt's end, and the key ends at a page's before that. The cached key
then has less than a window live. This shows what follows from it.

python stateful_tests/direct/cache_decode_tail.py sglang==1.0.1 [python|rust]
"""

import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from objects import common, release, server

from kvcheck import SyncWatch
from kvoracle import Geometry, Variant

PAGE, WINDOW, PAGES = 4, 6, 16
CORE = sys.argv[2] if len(sys.argv) > 2 else None

decode = release.module("srt.disaggregation.decode")
builder = release.module("srt.mem_cache.kv_cache_builder")


def decode_server(bigram):
    """Its preallocation queue, without the connection to a prefill server."""

    def params(make, **arguments):
        server.override(
            "disagg", disaggregation_mode="decode", disaggregation_decode_enable_radix_cache=True
        )
        pool = arguments["token_to_kv_pool_allocator"]
        gates = builder.swa_gates_tree_prefix_match(pool, pool.get_kvcache())
        return make(**arguments, swa_gates_prefix_match=gates)

    geometry = Geometry(Variant.HYBRID, PAGE, PAGES, PAGES, WINDOW, bigram=bigram)
    with patch.object(server, "_params", partial(params, server._params)):
        tree = server.build(geometry, "unified", CORE)
    queue = object.__new__(decode.DecodePreallocQueue)
    queue.tree_cache, queue.req_to_token_pool = tree, tree.req_to_token_pool
    queue.token_to_kv_pool_allocator = tree.token_to_kv_pool_allocator
    queue._uses_swa_tail_prealloc = lambda: True  # As for any hybrid pool at P>1. Ours is bare.
    queue.scheduler = SimpleNamespace(enable_hisparse=False, enable_decode_hicache=False)
    return queue, tree


def received(queue, tree, prompt):
    """A request whose prompt has arrived and is cached, and how much of it was reused."""
    req = server.api.new_request(str(len(prompt)), prompt, 8)
    match = queue._match_prefix_and_lock(req)
    if match.l1_prefix_len:
        tree.release_swa(req.lock)
    queue._pre_alloc(req, match.prefix_indices, match.l1_prefix_len, match.decode_prefix_len)
    req.kv.protect_prefix(match.decode_prefix_len)
    req.output_ids.append(0)
    req.init_next_round_input()
    common.checkpoint_kv_cache(req, tree)
    return req, match.l1_prefix_len


def evict_all(tree):
    server.api.evict(tree, PAGES * PAGE, PAGES * PAGE)
    tree.sanity_check()


def free_pages(tree):
    pool = tree.token_to_kv_pool_allocator
    sides = pool.full_attn_allocator, pool.swa_attn_allocator
    return [Counter(side.free_pages.tolist()) for side in sides]


def in_use_and_free(tree, req, length):
    """Pages that its next token attends to. An SWA slot of 0 is one that has no peer."""
    row = tree.req_to_token_pool.req_to_token[req.kv.req_pool_idx, :length].long()
    peers = tree.token_to_kv_pool_allocator.full_to_swa_index_mapping[row[-WINDOW:]]
    used = ({slot // PAGE for slot in slots.tolist()} for slots in (row, peers))
    return sum(len(u & {0, *free}) for u, free in zip(used, free_pages(tree), strict=True))


def show(length, bigram):
    queue, tree = decode_server(bigram)
    first, _ = received(queue, tree, bytes(range(length)))
    floor, cached = first.kv.max_evicted_seqlen, first.kv.cache_protected_len
    evict_all(tree)
    lost = in_use_and_free(tree, first, length)
    server.api.release(tree, first, insert=True)
    second, reused = received(queue, tree, bytes(range(length + 12)))
    evict_all(tree)
    lost += in_use_and_free(tree, second, length + 12)
    server.api.release(tree, second, insert=True)
    evict_all(tree)
    once = all(free == Counter(range(1, PAGES + 1)) for free in free_pages(tree))
    print(
        f"{length} tokens, {bigram=}: peers from {floor}, cached {cached}, reused {reused}, "
        f"in use and free {lost}, all free once {once}"
    )


with SyncWatch(emulate=True):  # Only so that "cuda" exists.
    show(16, bigram=False)
    show(16, bigram=True)
    show(17, bigram=True)
    show(11, bigram=False)
