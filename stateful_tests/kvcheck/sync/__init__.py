"""Finds the places where the host waits for the GPU, with or without a GPU."""

from kvcheck.sync.observer import unheard
from kvcheck.sync.records import Sync
from kvcheck.sync.self_test import BlindWatchError
from kvcheck.sync.watch import SyncWatch, kernel_launch

__all__ = ["BlindWatchError", "Sync", "SyncWatch", "kernel_launch", "unheard"]
