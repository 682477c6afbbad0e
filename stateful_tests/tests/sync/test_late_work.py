"""In a search, work on a stream runs as late as its events allow."""

from itertools import chain, islice

import pytest
import torch

from kvcheck.drivers.sequence import RandomSequence
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.lockstep.monitor import Monitor
from kvcheck.model.configuration import Configuration
from kvcheck.sync import SyncWatch
from kvcheck.sync.emulated import pinned, streams
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import Variant
from kvoracle.properties import StreamUnordered
from kvpool import transfer


@pytest.fixture
def call():
    (monitor := Monitor("cpu")).build("nothing", int)
    return lambda function, *arguments: monitor.call("test", function, *arguments)


def download():
    host = torch.zeros(2, dtype=torch.int64, pin_memory=True)
    host.copy_(torch.arange(1, 3, device="cuda"), non_blocking=True)
    return host, torch.cuda.current_stream().record_event()


class Noted(streams.Work):
    def __init__(self, log, name):
        self.on_run = lambda: log.append(name)


@pytest.mark.parametrize(
    "wait",
    [
        lambda event: event.synchronize(),
        lambda event: event.query(),
        lambda event: torch.cuda.synchronize(),
        lambda event: torch.ones(1, device="cuda").item(),
    ],
)
def test_a_download_arrives_when_something_waits_for_it(call, wait):
    host, event = call(download)
    assert host.tolist() == [1, 2]  # For the checker's own reading.
    assert call(host.tolist) == [0, 0]
    assert call(lambda: (wait(event), host.tolist())[1]) == [1, 2]


def test_a_wait_for_another_stream_does_not_bring_it(call):
    host, _ = call(download)
    assert call(lambda: (torch.cuda.Stream().synchronize(), host.tolist())[1]) == [0, 0]


def test_outside_a_search_it_arrives_at_once():
    with SyncWatch(emulate=True):
        assert download()[0].tolist() == [1, 2]


@pytest.mark.parametrize("waits", [True, False])
def test_a_download_is_right_only_behind_the_work_that_writes_its_source(call, waits):
    def copy_on_another_stream():
        result, forward = torch.ones(1, device="cuda"), torch.cuda.Stream()
        forward.launch(step := streams.Work())
        pinned.written_by(step, result)
        if waits:
            torch.cuda.current_stream().wait_stream(forward)
        host = result.to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return host.tolist()

    assert (call(copy_on_another_stream) == [1]) == waits


def test_an_uploads_source_must_stay_until_it_is_done(call):
    def upload(host, value):
        return host.fill_(value).to("cuda", non_blocking=True)

    host = call(lambda: torch.zeros(1, pin_memory=True))
    call(upload, host, 1)
    call(lambda: torch.cuda.synchronize())
    call(upload, host, 2)
    with pytest.raises(StreamUnordered, match=r"test_late_work\.py:\d+ in upload"):
        call(upload, host, 3)


def test_work_runs_in_order_once_an_eager_stream_waits_for_it():
    log, (first, second, main) = [], (streams.Stream() for _ in range(3))
    main.is_eager = True
    first.launch(Noted(log, "a"))
    second.wait_stream(first)
    second.launch(Noted(log, "b"))
    event = second.record_event()
    first.launch(Noted(log, "c"))
    assert log == []
    main.wait_event(event)
    assert (log, event.query()) == (["a", "b"], False)
    event.synchronize()
    assert (log, event.query(), first.query()) == (["a", "b"], True, False)


def reads_at_once(counters):
    return counters.peek()


_buffers = {}


def reuses_its_buffer(values, device):
    host = _buffers.setdefault(
        len(values), torch.zeros(len(values), dtype=torch.int64).pin_memory()
    )
    return host.copy_(torch.tensor(values, dtype=torch.int64)).to(device, non_blocking=True)


@pytest.mark.parametrize("fault", ["download", "upload"])
def test_the_search_catches_a_race_in_kvpools_own_transfers(fault, monkeypatch):
    if fault == "download":
        monkeypatch.setattr(transfer.Counters, "wait", reads_at_once)
    else:
        monkeypatch.setattr(transfer.upload, "__code__", reuses_its_buffer.__code__)
        monkeypatch.setattr(transfer, "_buffers", {}, raising=False)
    loaded, choices = LoadedTarget(load_target("builtin", "cpu")), SeededChoices(1)
    layer, options = "allocator" if fault == "download" else "cache", (("backend", "torch"),)
    configuration = Configuration(layer, Variant.HYBRID, 2, (*options, ("contracts", "off")))
    runs = (RandomSequence(loaded, configuration, choices).run(50) for _ in range(40))
    [failure] = islice(chain.from_iterable(runs), 1)
    due = {"download": ("size.wrong", "refusal.changed_state"), "upload": ("stream.unordered",)}
    assert failure.violation.name in due[fault]
