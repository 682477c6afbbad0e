"""Runs FreeToken's loop, with no oracle: requests that share a prefix corrupt its pools.

python stateful_tests/direct/freetoken_checkpoint.py freetoken==0.2.1
"""

import sys

from freetoken_loop import WINDOW, Loop, load

from kvcheck.sync import SyncWatch

SYSTEM = [1] * 300
server = load(sys.argv[1])


def with_a_locked_tombstone(overlap):
    loop = Loop(server, overlap)
    loop.send(0, SYSTEM + [2] * 200, max_tokens=20)  # It runs on, and locks the shared prefix.
    loop.send(1, SYSTEM + [3] * 200, max_tokens=2)  # Its finish frees that prefix's peers.
    loop.finish(1)
    return loop


def waits():
    return ", ".join(sorted({f"{sync.operation} in {sync.function}" for sync in watch.syncs}))


with SyncWatch(emulate=True) as watch:
    for overlap, own_tokens in ((True, WINDOW // 2), (False, WINDOW // 2), (True, WINDOW)):
        loop = with_a_locked_tombstone(overlap)
        loop.send(2, SYSTEM + [4] * own_tokens, max_tokens=5)
        loop.turn()
        loop.turn()
        (request,) = (r for r in loop.scheduler.decode_manager.running_reqs if r.uid == 2)
        row = loop.manager.page_table[request.table_idx, : request.cached_len].tolist()
        free_in_use = len(set(row) & set(loop.manager.free_slots.tolist()))
        loop.finish(2)
        print(
            f"{'overlap' if overlap else 'normal'} loop, {own_tokens} tokens after the prefix: "
            f"{free_in_use} pages free while in use, then {loop.duplicates()} free twice; "
            f"idle check: {loop.idle_check()}"
        )

    loop = with_a_locked_tombstone(overlap=True)
    for uid in (2, 3):  # Each finishes on its first token, so neither is checkpointed.
        loop.send(uid, SYSTEM + [4] * (uid - 1), max_tokens=1)
        loop.finish(uid)
    print(f"after a finish over the locked tombstone, {loop.reused[3]} of 301 tokens are reused")

    watch.syncs.clear()
    loop.finish(0)
    print("waits:", waits())

    loop = Loop(server)
    loop.send(0, SYSTEM + [2] * 8000, max_tokens=20)  # Its second chunk frees the prefix's peers.
    loop.send(1, SYSTEM + [4] * (WINDOW // 2), max_tokens=5)
    loop.finish(1)
    print(f"beside chunks: {loop.duplicates()} free twice; idle check: {loop.idle_check()}")

    loop = Loop(server, page_size=4, window=0)
    watch.syncs.clear()
    loop.idle_check()
    print("waits when idle, at page size 4:", waits())
