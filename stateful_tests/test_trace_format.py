"""Traces as kvcheck writes them, and as people save and edit them."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from kvcheck.bench import Bench
from kvcheck.configuration import Selection
from kvcheck.drivers.walk import Walk
from kvcheck.errors import CheckError
from kvcheck.picks import Picks
from kvcheck.targets import load_target
from kvcheck.trace import Trace, format_trace, parse_trace, read_trace
from kvoracle.cache.commands import CACHE_COMMANDS
from kvoracle.commands import ALLOCATOR_COMMANDS

CLEAN = Path(__file__).with_name("traces") / "offset-pairing-across-a-group.trace"
HEADER = "kvcheck-trace 1\nvariant single\npage-size 1\npages 2\n"


def test_every_command_is_generated_and_reads_back_as_it_was_written():
    bench, entropy, seen = Bench(load_target("builtin", "cpu")), random.Random(0), set()
    for configuration in bench.configurations(Selection(options=(("contracts", "off"),))) * 3:
        walk = Walk(bench, configuration, Picks(entropy.randbytes(32)))
        for _ in range(40):
            walk.step(Picks(entropy.randbytes(32)))
        trace = Trace(walk.lockstep.setup, tuple(walk.lockstep.steps))
        assert parse_trace(format_trace(trace, comments=["one\nclear\rtwo"])).trace == trace
        seen |= set(map(type, trace.steps))
    assert seen == {*ALLOCATOR_COMMANDS, *CACHE_COMMANDS}


def test_an_option_keeps_its_exact_text():
    trace = read_trace(CLEAN).trace
    trace = replace(trace, setup=replace(trace.setup, options=(("Path", "A b#c=%41\n\xe9"),)))
    assert parse_trace(format_trace(trace)).trace == trace


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"# caf\xe9\n{text}".encode("cp1252"),
        lambda text: text.upper().rstrip().encode(),
        lambda text: text.replace("\n", "  # note\n\n\t ").replace(" ", "\xa0 ").encode(),
        lambda text: text.replace(":", " : ").replace("=", " = ").replace("+", " + ").encode(),
    ],
)
def test_a_file_as_people_save_it(save, tmp_path):
    (tmp_path / "t").write_bytes(save(CLEAN.read_text()))
    assert read_trace(tmp_path / "t").trace == read_trace(CLEAN).trace


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "t: it is empty"),
        ("alloc a+1", "t:1: not a trace"),
        ("kvcheck-trace 2", "t:1: format 2 needs a newer kvcheck"),
        ("kvcheck-trace 1\nclear", "t: the header has no variant line"),
        (HEADER, "t: it has no steps"),
        (HEADER + "pages 3", "t:5: pages is given twice"),
        (HEADER + "swa-pages 1\nclear", "takes no SWA pages"),
        (HEADER + "clear\nswa-pages 1", "t:6: swa-pages belongs above"),
        (HEADER + "shows peer.stail", "did you mean peer.stale?"),
        (HEADER + "aloc a+1", "t:5: unknown command 'aloc' (did you mean alloc?)"),
        (HEADER + "alloc", "t:5: alloc lacks its growth"),
        (HEADER + "alloc a+1 b+1", "takes no argument 'b+1'"),
        (HEADER + "free a[-1:2]", "expected positions such as a[0:4], not 'a[-1:2]'"),
        (HEADER + "free a[0:2] indices=int8", "one of plain, reused, view"),
        (HEADER.replace("pages 2", "pages 999999999") + "clear", "at most 16,777,216 slots"),
    ],
)
def test_a_bad_file_gives_line_and_cause(text, message):
    with pytest.raises(CheckError) as caught:
        parse_trace(text, "t")
    assert message in str(caught.value)
