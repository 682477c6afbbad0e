"""Calls SGLang directly, with no oracle: what the search finds in its host tier.

python stateful_tests/direct/cache_host.py sglang==0.5.19
python stateful_tests/direct/cache_host.py sglang==1.0.1
"""

from objects import server

from kvcheck import SyncWatch
from kvcheck.sync.emulated.streams import complete
from kvcheck.targets.sglang.cache.requests import Request
from kvoracle import Geometry, Variant

api = server.api


def build(swa_pages, write_policy="write_through", window=4):
    geometry = Geometry(Variant.HYBRID, 4, 16, swa_pages, window, host_pages=16, host_swa_pages=16)
    return server.build(geometry, "unified", "python", write_policy=write_policy)


def matched(tree, prompt):
    req = api.new_request(str(prompt), prompt, 1)
    req.init_next_round_input(tree)
    return req


def prefilled(tree, *prompts):
    reqs = [matched(tree, prompt) for prompt in prompts]
    for req, prompt in zip(reqs, prompts, strict=True):
        api.lock_match(tree, req)
        Request(req, shielded=False).plan_chunk(len(prompt))
    api.new_batch(tree, reqs).prepare_for_extend()
    return reqs


def finish_backups(tree):
    tree.check_hicache_events()  # Later releases submit them here.
    for ack in tree.cache_controller.ack_write_queue:
        complete(ack.finish_event.behind)
    tree.check_hicache_events()


def on_the_host_alone(tree, prompt):
    api.release(tree, *prefilled(tree, prompt), insert=True)
    finish_backups(tree)
    api.evict(tree, len(prompt), 0)


def loads(tree, prompt):
    queue = tree.cache_controller.load_queue
    before = len(queue)
    req = matched(tree, prompt + b"\1")
    api.lock_match(tree, req)
    api.load_back(tree, req)
    api.unlock_match(tree, req)
    return len(queue) > before


def window_peers_after_an_acknowledgement():
    """The short request splits and revives a tombstone that the long one's backup has locked."""
    tree = build(16)
    long, short = prefilled(tree, bytes(17), bytes(4))
    for req in long, short:
        api.checkpoint(tree, req, is_last_chunk=True)
    finish_backups(tree)
    api.evict(tree, 0, 64)
    slots = list(Request(short, shielded=False).row(tree).slots)
    return int(tree.token_to_kv_pool_allocator.full_to_swa_index_mapping[slots].count_nonzero())


def waits_of_a_load_back(watch, has_room):
    tree = build(2)
    on_the_host_alone(tree, bytes(8))
    if not has_room:
        prefilled(tree, b"\2" * 8)
    watch.syncs.clear()
    assert loads(tree, bytes(8)) == has_room
    tree.ready_to_load_host_cache()
    return sorted({f"{sync.operation} in {sync.function}" for sync in watch.syncs})


def evicted_after_a_refusal():
    """The refused load-back's window reaches from the host into the device's last node."""
    tree = build(4, window=12)
    for length in 4, 8, 16:
        api.release(tree, *prefilled(tree, bytes(length)), insert=True)
    finish_backups(tree)
    api.evict(tree, 8, 0)
    api.evict(tree, 0, 4)  # So that the request's own match, which admission locks, is empty.
    prefilled(tree, b"\2" * 8)
    assert not loads(tree, bytes(16))
    before = tree.full_evictable_size()
    api.evict(tree, before, 0)
    return f"{before - tree.full_evictable_size()} of {before}"


def loads_beside_another(write_policy):
    """The first brings the full pages of both, and the second needs only its peers."""
    tree = build(16, write_policy)
    api.release(tree, *prefilled(tree, bytes(12)), insert=True)
    on_the_host_alone(tree, bytes(16))
    assert loads(tree, bytes(16))
    try:
        return "loads" if loads(tree, bytes(12)) else "is refused"
    except AssertionError:
        return "fails an assertion"


with SyncWatch(emulate=True) as watch:
    print(f"peers left in a running window of 4: {window_peers_after_an_acknowledgement()}")
    print(f"waits of a load-back: {waits_of_a_load_back(watch, has_room=True)}")
    print(f"waits of a refused one: {waits_of_a_load_back(watch, has_room=False)}")
    print(f"unlocked tokens evicted after a refused one: {evicted_after_a_refusal()}")
    for policy in "write_through", "write_back":
        print(f"beside another, with {policy}, it {loads_beside_another(policy)}")
