"""Drives a KV-cache allocator in lockstep with the oracle, under a watch for host syncs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcheck.pytest_plugin.declaration import suite
    from kvcheck.sync import SyncWatch

__all__ = ["SyncWatch", "suite"]


def __getattr__(name: str) -> Any:
    # On demand, because importing torch takes seconds and `kvcheck --help` should not.
    if name == "SyncWatch":
        from kvcheck.sync import SyncWatch

        return SyncWatch
    if name == "suite":
        from kvcheck.pytest_plugin.declaration import suite

        return suite
    raise AttributeError(f"module 'kvcheck' has no attribute {name!r}")
