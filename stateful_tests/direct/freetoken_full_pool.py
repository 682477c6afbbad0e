"""Runs FreeToken's loop, with no oracle: prompts that fill the SWA pool kill the scheduler.

python stateful_tests/direct/freetoken_full_pool.py freetoken==0.2.1

All settings are a server's defaults, and each case runs with overlap and without.
"""

import sys
import traceback

from freetoken_loop import WINDOW, Loop, load

from kvcheck.sync import SyncWatch


def serve(overlap, lengths):
    """The prompts arrive together, and share no token."""
    loop = Loop(server, overlap)
    for uid, length in enumerate(lengths):
        loop.send(uid, [uid] * length, max_tokens=2)
    try:
        loop.finish(*loop.running)
    except (AssertionError, RuntimeError) as error:
        return f"{error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}"
    return f"idle check {loop.idle_check()}"


server = load(sys.argv[1])
with SyncWatch(emulate=True):
    pool = Loop(server).manager.swa_available_size
    rest = pool - WINDOW - 1  # What a chunk that fills the pool leaves for the next.
    for lengths in ([pool - 1], [pool], [pool + 1], [pool + rest], [rest, 2 * WINDOW]):
        print(f"{lengths}: overlap: {serve(True, lengths)}; normal: {serve(False, lengths)}")
