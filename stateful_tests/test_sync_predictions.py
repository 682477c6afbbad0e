"""Checks the emulated device's predictions against a real GPU."""

import pytest
import torch

from kvcheck.sync import SyncWatch
from sync_snippets import REJECTED, SYNC_FREE, WAITING, run

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True, params=[False, True], ids=["plain", "inference_mode"])
def _grad_mode(request):
    with torch.inference_mode(request.param):
        yield


@pytest.mark.parametrize("snippet", [*WAITING, *SYNC_FREE])
def test_the_gpu_waits_where_predicted(snippet):
    predicted = run(snippet, SyncWatch(emulate=True))
    observed = run(snippet, SyncWatch(emulate=False))
    # One prediction can stand for several real waits, so counts are not compared.
    assert bool(observed) == bool(predicted), f"predicted {predicted}, observed {observed}"
    assert all(sync.file == "<snippet>" and not sync.unknown for sync in observed), observed


@pytest.mark.parametrize("snippet", REJECTED)
def test_the_gpu_rejects_what_the_emulation_rejects(snippet):
    with pytest.raises((RuntimeError, TypeError)):
        run(snippet, SyncWatch(emulate=False))


def test_the_gpu_counts_launches_and_restores_the_debug_mode():
    before = torch.cuda.get_sync_debug_mode()
    watch = SyncWatch(emulate=False)
    assert run("t[1:] + 1, t.new_empty(2), host + 1, t[idx]", watch) == []
    assert watch.launches == 2
    assert torch.cuda.get_sync_debug_mode() == before
