"""The emulated device's verdict on every snippet."""

from contextlib import nullcontext

import pytest
import torch

from kvcheck.sync import SyncWatch
from kvcheck.sync.emulated import observer, shortcuts
from sync_snippets import REJECTED, SYNC_FREE, WAITING, run


@pytest.fixture(params=["plain", "inference_mode", "no_grad", "no_shortcuts"])
def watch(request, monkeypatch):
    if request.param == "no_shortcuts":
        for function in shortcuts.HANDLERS:
            if function not in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
                monkeypatch.delitem(observer.HANDLERS, function)
    with getattr(torch, request.param, nullcontext)():
        yield SyncWatch(emulate=True)


@pytest.mark.parametrize("snippet", WAITING)
def test_a_wait_is_named_and_blamed_on_its_caller(watch, snippet):
    seen = {(sync.operation, sync.file, sync.unknown) for sync in run(snippet, watch)}
    assert seen == {(WAITING[snippet], "<snippet>", False)}


@pytest.mark.parametrize("snippet", SYNC_FREE)
def test_sync_free_code_passes(watch, snippet):
    assert run(snippet, watch) == []


@pytest.mark.parametrize("snippet", REJECTED)
def test_what_cuda_rejects_is_rejected(watch, snippet):
    with pytest.raises((RuntimeError, TypeError), match=r"cuda|pinned"):
        run(snippet, watch)
