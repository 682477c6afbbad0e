"""A baseline keeps known faults quiet, and nothing else."""

import json
import re
import sys
from pathlib import Path

import pytest

from command_line import ROOT
from kvcheck.errors import CheckError
from kvcheck.lockstep.source_lines import _by_source
from kvcheck.search.baseline.file import read_baseline
from kvcheck.targets import load_target

BASELINE = Path("kvcheck-baseline.toml")
RELEASED = ROOT / "stateful_tests/baselines/format-1.toml"
ENGINE = """
import kvpool

class Mine(kvpool.HybridAllocator):
    def free_segment(self, x, *, start_pos):
        {0}
        super().free_segment(x, start_pos=start_pos)

    def leak_peers(self, x):
        self.clear_full_to_swa_mapping(x)
        self.free_full(x)

def build(variant, size, size_swa, page_size, device):
    return Mine(size, size_swa, page_size, device) if variant == "hybrid" else None
"""
SYNC = "x = x[x > 0]"
LEAK_OF_THREE = "if len(x) == 3: return self.leak_peers(x)"


@pytest.fixture
def check(command, monkeypatch):
    """Writes the engine with those lines in `free_segment`, as a new commit would, and runs."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*lines, flags="", seed=1):
        Path("mine.py").write_text(ENGINE.format("\n        ".join(lines)))
        sys.modules.pop("mine", None)
        load_target.cache_clear()
        _by_source.cache_clear()
        steps = 1500 if "--update-baseline" in flags else 400  # An update must meet the fault.
        words = f"run mine:build --page-size 1 --steps {steps} --seed {seed} --json r.json {flags}"
        status, output = command(words)
        return status, output, json.loads(Path("r.json").read_text())

    return run


def test_a_known_sync_is_quiet_wherever_its_line_moves_and_a_new_one_is_not(check):
    assert check(SYNC)[0] == 1
    assert check(SYNC, flags="--update-baseline")[0] == 0
    status, output, report = check("# A comment.", "pass", f"{SYNC}  # Another.", seed=2)
    assert (status, report["findings"], report["stale"]) == (0, [], [])
    assert [finding["property"] for finding in report["accepted"]] == ["sync.host_wait"]
    assert "no new finding" in output
    for new in ("len(x) and x[0].item()", SYNC):
        status, output, report = check(SYNC, new)
        assert output.count("(not new)") == 1
        assert (status, report["stale"]) == (1, [])
        assert len(report["findings"][0]["places"]) == 2


@pytest.mark.parametrize(
    ("new", "used_to_pass"),
    [
        ("if len(x) == 1: return self.leak_peers(x)", True),
        # It shows when the group ends, as the known one does there.
        ("if self.in_free_group and len(x): return self.leak_peers(x)", True),
        ("if len(x) == 2: return self.free_swa(x)", False),  # The other pool leaks.
    ],
)
def test_a_new_leak_in_the_method_of_a_known_one_fails(check, new, used_to_pass):
    update = "--update-baseline --steps 5000"  # A leak inside a group is rare.
    assert check(LEAK_OF_THREE, flags=update)[0] == 0
    assert check(LEAK_OF_THREE, seed=2)[0] == 0
    status, _, report = check(LEAK_OF_THREE, new, flags="--steps 1500")
    assert status == 1
    assert used_to_pass in [finding["used_to_pass"] for finding in report["findings"]]
    assert check(LEAK_OF_THREE, new, flags=update)[0] == 0
    assert check(LEAK_OF_THREE, new)[0] == 0


def test_another_fault_on_a_passing_trace_fails_without_a_search(check):
    assert check(LEAK_OF_THREE, flags="--update-baseline")[0] == 0
    status, _, report = check(LEAK_OF_THREE, "assert len(x) != 1", flags="--steps 1")
    assert (status, [f["property"] for f in report["findings"]]) == (1, ["crash.exception"])


@pytest.mark.parametrize(
    "crash",
    [
        "assert False",
        "__import__('ctypes').string_at(0)",
        pytest.param("__import__('time').sleep(60)", marks=pytest.mark.slow),
    ],
)
def test_an_accepted_crash_that_spreads_fails(check, crash):
    def engine(condition):
        return f"trips = {condition}", f"if trips: {crash}"

    quick = "--hang-seconds 0.3"
    assert check(*engine("len(x) == 3"), flags=f"--update-baseline {quick}")[0] == 0
    assert check(*engine("len(x) == 3"), flags=quick, seed=2)[0] == 0
    status, _, report = check(*engine("True"), flags=quick)
    assert status == 1
    assert any(finding["used_to_pass"] for finding in report["findings"])


def test_an_update_gives_passing_sequences_to_an_entry_that_has_none(check):
    check("assert len(x) != 3", flags="--update-baseline")
    entries = read_baseline(BASELINE).entries
    BASELINE.write_text(re.sub(r"(?ms)^passing = \[.*?^\]\n", "", BASELINE.read_text()))
    assert not any(entry.passing for entry in read_baseline(BASELINE).entries)
    check("assert len(x) != 3", flags="--update-baseline")
    assert read_baseline(BASELINE).entries == entries


def test_waste_fails_if_it_is_new_against_the_baseline(command):
    run = "run faulty_engines:build --page-size 1 --steps 300 --seed 1 -o"
    assert command(run, "fault=RefusesAnExactFit", "--update-baseline")[0] == 0
    assert command(run, "fault=RefusesAnExactFit")[0] == 0
    assert command(run, "fault=RefusesMore")[0] == 1  # The same waste, and more of it.
    status, output = command(run, "fault=LaunchesBeforeRefusing")
    assert status == 1
    replay = next(line for line in output.splitlines() if "kvcheck replay" in line)
    assert command(replay.strip().removeprefix("kvcheck"))[0] == 1


def test_an_update_learns_both_symptoms_of_one_command(check):
    """A plain run leaves the command out after whichever comes first."""
    either = "if len(x) % 2: return self.leak_peers(x)", "if len(x): return self.free_swa(x)"
    check(*either, flags="--update-baseline")
    entries = read_baseline(BASELINE).entries
    assert {e.place for e in entries if e.operation == "free_segment"} == {"full pool", "SWA pool"}


def test_an_update_accepts_all_that_its_own_traces_show(check):
    """The search meets only the wait. Shrunk, its trace has pools of one page, and so crashes."""
    lines = SYNC, "assert self.full_to_swa_index_mapping.numel() > 3"
    assert check(*lines, flags="--update-baseline --steps 60")[0] == 0
    assert "crash.exception" in {entry.property for entry in read_baseline(BASELINE).entries}
    assert check(*lines, flags="--steps 60")[0] == 0


def test_an_entry_that_no_longer_fires_is_reported_and_an_update_keeps_every_edit(check):
    check(SYNC, flags="--update-baseline")
    edited = BASELINE.read_text().replace('reason = ""', '# Ask Ada.\nreason = "caf\xe9"  # Soon.')
    BASELINE.write_text(edited)
    status, output, report = check("pass")
    assert (status, [entry["reason"] for entry in report["stale"]]) == (0, ["caf\xe9"])
    assert "No longer fires: sync.host_wait in free_segment, hybrid, page size 1," in output
    assert f"mine.py in free_segment: {SYNC}" in output
    check(LEAK_OF_THREE, flags="--update-baseline")
    assert BASELINE.read_text().startswith(edited)
    assert "page.leaked" in {entry.property for entry in read_baseline(BASELINE).entries}


def test_a_place_may_be_copied_from_the_report(check):
    site = check(SYNC)[2]["findings"][0]["differences"][0]["subject"]
    entry = f'[[accepted]]\nengine = "mine:build"\nproperty = "sync.host_wait"\nplace = "{site}"'
    BASELINE.write_text(f"format = 1\n{entry}")
    assert check(SYNC)[0] == 0
    BASELINE.write_text(BASELINE.read_text().replace("mine:", "old:"))
    assert "no entry for the engine mine:build, only for old:build" in check(SYNC)[1]


def test_an_entry_is_for_one_engine_and_is_stale_only_where_it_was_searched(command):
    entry = '[[accepted]]\nengine = "{}"\nproperty = "page.leaked"\npaged = true\n'
    faulty = "run faulty_engines:build -o fault=LeaksPeers --steps 300 --seed 1 --page-size"
    own = entry.format("faulty_engines:build")
    BASELINE.write_text("format = 1\n" + entry.format("sglang"))
    assert command(faulty, 2)[0] == 1
    BASELINE.write_text("format = 1\n" + own + own.replace("page.leaked", "peer.stale"))
    assert command(faulty, 2)[0] == 0
    status, output = command(faulty, 1)
    assert (status, "fire" in output) == (1, False)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace('"sglang"', '"SGLang==0.5.13"').replace("A p", "A\xa0p").encode(),
        lambda text: text.replace("\n", "\n\n  ").replace("property", "Property").encode(),
        lambda text: text.replace('"hybrid"', '" Hybrid"').rstrip().encode(),
    ],
)
def test_a_released_baseline_opens_whole_however_it_is_saved(save, tmp_path):
    (tmp_path / "b").write_bytes(save(RELEASED.read_text()))
    entries = read_baseline(tmp_path / "b").entries
    assert entries == read_baseline(RELEASED).entries
    assert [(e.property, len(e.trace.steps), len(e.passing)) for e in entries] == [
        ("refusal.changed_state", 2, 1),
        ("sync.host_wait", 2, 0),
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format = 1", "format = 2", "format 2 needs a newer kvcheck"),
        ("format = 1", "", "not a baseline"),
        ("paged = true", "paged = ", "not valid TOML in UTF-8: Invalid value (at line 10"),
        ("paged = true", 'paged = "yes"', "entry 1: paged: Expected `bool"),
        (
            "sync.host_wait",
            "sync.hostwait",
            "entry 2: property: there is no such choice (did you",
        ),
        ("operation", "operaton", "unknown key 'operaton' (did you mean operation?)"),
        ('engine = "sglang"', "", "entry 1: it has no engine"),
        ("alloc_full a+2", "aloc_full a+2", "entry 1: trace: item 8, counting by semicolons: unk"),
        ("[[accepted]]", "[[acepted]]", "did you mean accepted?"),
    ],
)
def test_a_bad_baseline_gives_the_cause_and_is_left_alone(old, new, cause, command):
    BASELINE.write_text(text := RELEASED.read_text().replace(old, new))
    status, output = command("run --update-baseline")
    assert (status, BASELINE.read_text()) == (2, text)
    assert cause in output


def test_a_baseline_in_another_encoding_gives_the_cause(tmp_path):
    (tmp_path / "b").write_text(RELEASED.read_text(), "utf-16")
    with pytest.raises(CheckError, match="this is not UTF-8"):
        read_baseline(tmp_path / "b")


def test_a_baseline_that_was_named_must_exist(tmp_path):
    with pytest.raises(CheckError, match="cannot read"):
        read_baseline(tmp_path / "missing.toml")
