"""Runs FreeToken's loop, with no oracle, into two faults that only its earlier releases have.

python stateful_tests/direct/freetoken_fixed.py freetoken==0.1.2
"""

import sys

from freetoken_loop import Loop, load

from kvcheck.sync import SyncWatch

server = load(sys.argv[1])
with SyncWatch(emulate=True):
    loop = Loop(server)
    loop.send(0, [1] * 10, max_tokens=8)
    loop.finish(0)
    print(f"{loop.answered[0]} of 8 tokens")

    loop = Loop(server, page_size=4, window=0, pages=1024)
    loop.send(0, [1] * 2042, max_tokens=8)  # Together they have 4,096 tokens, in 1,025 pages.
    loop.send(1, [2] * 2038, max_tokens=8)
    try:
        loop.finish(0, 1)
        print("both are served")
    except AssertionError as error:
        print(f"died: {error}")
