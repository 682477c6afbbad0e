"""Runs FreeToken's loop, with no oracle, under concurrent conversations that call tools.

python stateful_tests/direct/freetoken_load.py freetoken==0.1.2 [SEEDS]

Each seed is run as it is, one conversation at a time, and with the faulty checkpoint skipped.
"""

import random
import sys
from itertools import count

from freetoken_loop import MOST_RUNNING, Loop, avoid_the_fault, load

from kvcheck.sync import SyncWatch

REQUESTS = 120  # Enough for the free list to go round, so that duplicates are handed out.


def serve(seed, clients):
    """A turn's prompt is the last one, its answer, and a tool's result of any length."""
    chance, uids, loop = random.Random(seed), count(), Loop(server)
    histories, most_duplicates = {}, 0

    def ask(history):
        if history is None or len(history) > 2000 or chance.random() < 0.3:
            history = [1] * 600  # A new conversation, with the system prompt that all share.
        prompt = history + [chance.randrange(2, 1000) for _ in range(chance.randint(10, 400))]
        uid, max_tokens = next(uids), chance.randint(2, 24)
        histories[uid] = prompt + [0] * max_tokens
        loop.send(uid, prompt, max_tokens)
        return uid

    sent = [ask(None) for _ in range(clients)]
    try:
        while loop.running:
            loop.turn()
            for uid in histories.keys() - loop.running:
                history = histories.pop(uid)
                sent += [ask(history)] if len(sent) < REQUESTS else []
                most_duplicates = max(most_duplicates, loop.duplicates())
    except (AssertionError, RuntimeError) as error:
        return f"up to {most_duplicates} pages free twice; died: {error}"
    return f"up to {most_duplicates} pages free twice; idle check: {loop.idle_check()}"


server = load(sys.argv[1])
seeds = range(int(sys.argv[2]) if sys.argv[2:] else 1)
with SyncWatch(emulate=True):
    for seed in seeds:
        print(f"seed {seed}, concurrent: {serve(seed, MOST_RUNNING)}")
        print(f"seed {seed}, one at a time: {serve(seed, 1)}")
    avoid_the_fault(server.release)
    for seed in seeds:
        print(f"seed {seed}, concurrent, without that checkpoint: {serve(seed, MOST_RUNNING)}")
