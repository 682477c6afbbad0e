"""Loads a FreeToken, and hands its adapter to kvcheck as any user's would be."""

from kvcheck.targets.adapted import Adapted
from kvcheck.targets.freetoken import PROJECT
from kvcheck.targets.freetoken.engine import FreeToken
from kvcheck.targets.loading.release import load_release


def load(name: str, device: str) -> Adapted:
    release = load_release(PROJECT, name)
    target = Adapted(name, device, FreeToken(release))
    target.torch_pin, target.root = release.torch_pin, release.root
    return target
