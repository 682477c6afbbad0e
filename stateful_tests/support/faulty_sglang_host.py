"""Breaks SGLang's host tier in this process, one way at a time, and searches for each fault.

python stateful_tests/support/faulty_sglang_host.py sglang==1.0.1

Prints each fault's name, the first property that the search met, and the steps that it took.
"""

import sys
from unittest.mock import patch

from kvcheck.drivers.sequence import RandomSequence
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.lockstep.generator import Focus
from kvcheck.model.configuration import Configuration
from kvcheck.sync.emulated import streams
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import Feature, Variant
from kvoracle.cache import commands as c

MOST_STEPS = 6000
LEADS = c.Finish, c.Evict, c.LoadBack
TREE = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"
CONTROLLER = "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller.HybridCacheController"
HOST_POOL = "sglang.srt.mem_cache.pool_host.base.HostKVCache"
COUNTER = "sglang.srt.managers.cache_controller.LayerDoneCounter"


def nothing(real, *args, **kwargs):
    return None


def unlocks_at_once(real, tree, node, lock, **kwargs):
    tree.dec_lock_ref(node, lock)
    real(tree, node, None, **kwargs)


def first_pool_only(real, *args):
    return real(*args)[:1]


def read_backwards(real, *args):
    return [part._replace(host_indices=part.host_indices.flip(0)) for part in real(*args)]


def keeps_a_page(real, controller, **kwargs):
    if (slots := real(controller, **kwargs)) is None:
        controller.mem_pool_device_allocator.full_attn_allocator.alloc(controller.page_size)
    return slots


def then_blocks(real, tree):
    real(tree)
    tree.writing_check(write_back=True)


def on_another_stream(real, tree):
    with streams.stream(streams.Stream()):
        real(tree)


FAULTS = {
    "write_through": {
        "backup-unlocks-its-source": (f"{TREE}._track_write_through_node", unlocks_at_once),
        "backup-skips-the-peers": (f"{CONTROLLER}._l2_transfers", first_pool_only),
        "backup-blocks": (f"{TREE}.flush_pending_backups", then_blocks),
        "host-free-does-nothing": (f"{HOST_POOL}.free", nothing),
        "load-keeps-its-host-lock": (f"{TREE}.dec_host_lock_ref", nothing),
        "load-reads-backwards": (f"{CONTROLLER}._l2_load_transfers", read_backwards),
        "model-does-not-wait": (f"{COUNTER}.wait_until", nothing),
        "refused-load-keeps-a-page": (f"{CONTROLLER}.load", keeps_a_page),
    },
    "write_back": {
        "write-back-is-not-awaited": (f"{TREE}._fence_write_back_on_streams", on_another_stream),
        "write-back-drops-with-room": (f"{TREE}._execute_and_commit_kv_backup", nothing),
    },
}


def broken(path, fault):
    patcher = patch(path, lambda *args, **kwargs: fault(real, *args, **kwargs))
    real = getattr(patcher.getter(), patcher.attribute)
    return patcher


def is_in_the_release(failure):
    """Waits that it has unbroken."""
    known = "spec_prepare_for_decode", "init_load_back"
    return failure.violation.name == "sync.host_wait" and failure.operation in known


def search(loaded, policy, most_steps):
    options = ("cache", "unified"), ("write_policy", policy)
    configuration = Configuration(
        "cache", Variant.HYBRID, 2, options, features=(Feature.HOST,), forces_features=True
    )
    choices, steps = SeededChoices(1), 0
    while steps < most_steps:
        sequence = RandomSequence(loaded, configuration, choices, focus=Focus(LEADS))
        for _ in range(50):
            steps += 1
            for failure in sequence.step():
                if failure.violation.category != "waste" and not is_in_the_release(failure):
                    return failure.violation.name, steps
    return "nothing", steps


loaded = LoadedTarget(load_target(sys.argv[1], "cpu"))
for policy, faults in FAULTS.items():
    print(f"unbroken-{policy}", *search(loaded, policy, 400))  # This also imports what is patched.
    for name, (path, fault) in faults.items():
        with broken(path, fault):
            print(name, *search(loaded, policy, MOST_STEPS))
