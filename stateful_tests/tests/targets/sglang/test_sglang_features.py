"""SGLang's scheduler with states, sessions, drafts, a host tier, and as a decode server."""

import pytest

from command_line import ROOT, kvcheck, output_of
from kvcheck.layers.trace_format import read_trace

pytestmark = pytest.mark.sglang

LATEST = "sglang==1.0.1"
TRACES = sorted((ROOT / "stateful_tests/traces/sglang-features").glob("*.trace"))
# What a script with no oracle says of each, and the older releases that have it too.
BOTH, LAST, NONE = ("0.5.20", "0.5.23"), ("0.5.23",), ()
KNOWN = {
    "aborted-turn-stays": ("b is given tokens that its client never sent", BOTH),
    "aborted-turn-with-a-state": ("SGLang raises for a _VirtualNode", NONE),
    "adopts-pages-still-loading": ("a reads other KV at 0", BOTH),
    "answer-counted-twice": ("a never ends", BOTH),
    "backups-hold-every-state": ("SGLang raises StateSlotsExhausted", LAST),
    "checkpoint-overwritten-in-place": ("b starts at 8 from the state after 12", BOTH),
    "close-frees-a-running-turn": ("a is given tokens that its client never sent", NONE),
    "dfs-weight-meets-a-session": ("SGLang raises for a _VirtualNode", BOTH),
    "loaded-turn-frees-its-row": ("SGLang raises RuntimeError('expand(", NONE),
    "preallocation-never-fits": ("a never ends", NONE),
    "preempted-turn-keeps-its-row": ("SGLang raises RuntimeError('alloc_req_slots", BOTH),
    "prefetch-meets-a-session": ("SGLang raises for a _VirtualNode", BOTH),
    "restore-overwrites-the-sent-state": ("c starts at 33 from the state after 32", LAST),
    "retracted-state-one-ahead": ("b starts at 29 from the state after 30", BOTH),
    "retracted-turn-loses-its-backup": ("SGLang raises AssertionError()", NONE),
    "second-turn-on-a-decode-server": ('SGLang raises AssertionError("session_id=', LAST),
    "sessions-hold-every-row": ("c never ends", BOTH),
    "sessions-pin-the-pool": ("c never ends", BOTH),
    "short-restore-stays-locked": ("c never ends", LAST),
    "state-off-the-page-grid": ("c starts at 12 from the state after 15", BOTH),
    "state-past-a-mixed-decode": ("c starts at 3 from the state after 4", NONE),
    "turn-after-an-aborted-load": ("c is refused", LAST),
    "turn-reads-past-the-drafts": ("b reads an unwritten slot at 6", BOTH),
    "window-tail-never-sent": ("b reads an unwritten slot at 3", BOTH),
    "write-back-finds-no-room": ("SGLang raises RuntimeError('Out of memory", BOTH),
}


def test_the_known_faults_show():
    assert set(output_of("support/replay_many.py", LATEST, *TRACES)) == set(KNOWN)


@pytest.mark.slow
@pytest.mark.parametrize("release", BOTH)
def test_older_releases_have_them_too(release):
    traces = [trace for trace in TRACES if release in KNOWN[trace.stem][1]]
    shown = output_of("support/replay_many.py", f"sglang=={release}", *traces)
    assert shown == [trace.stem for trace in traces]


@pytest.mark.slow
def test_they_are_confirmed_with_no_oracle():
    said = output_of("direct/scheduler_features.py", LATEST, *TRACES)
    for trace, line in zip(TRACES, said, strict=True):
        assert line.startswith(f"{trace.stem}: {KNOWN[trace.stem][0]}")


def test_every_defect_is_in_the_manual():
    manual = (ROOT / "docs/findings.md").read_text()
    assert [name for name in KNOWN if f"`{name}`" not in manual] == []


def test_no_trace_of_a_defect_needs_the_rust_core():
    """That core runs with few releases of torch, and a reader may have any."""
    traces = (ROOT / "stateful_tests/traces").glob("sglang*/*.trace")
    options = {option for trace in traces for option in read_trace(trace).trace.setup.options}
    assert {value for name, value in options if name == "core"} == {"python"}


def test_sessions_that_hold_the_rows_are_told_from_those_that_hold_the_pool(tmp_path):
    causes = {
        "sessions-hold-every-row": "room in every pool",
        "sessions-pin-the-pool": "the full pool tight beside them",
    }
    for name, cause in causes.items():
        trace = TRACES[0].with_stem(name)
        [finding] = kvcheck(tmp_path, "replay", trace, LATEST).report["findings"]
        assert finding["places"] == [f"waiting, with sessions open and {cause}"]


def test_the_stub_of_a_refused_prompt_may_begin_as_the_prompt_does(tmp_path):
    header = "kvcheck-trace 1\nlayer scheduler\nvariant single\npage-size 2\npages 15\n"
    features = "feature overlap\nfeature speculation\n"
    (tmp_path / "t").write_text(f"{header}{features}submit a 0*23 new=2\n2-6. step")
    done = kvcheck(tmp_path, "replay", "t", LATEST)
    assert done.returncode == 0, done.stdout + done.stderr


WAITS_FOR_A_PREFETCH = """\
kvcheck-trace 1
# b evicts part of c's prefix, so c asks the storage again, with a state slot from its match.
layer scheduler
variant single
page-size 16
pages 23
host-pages 1
feature mamba
feature speculation
option cache=unified
option kernels=stand-in
option core=python
setting speculative_num_steps=4
setting hicache_storage=true
setting hicache_storage_prefetch_policy=best_effort
setting mamba_chunk_size=2

submit a 1*333 new=7
step
submit b 1*33
step
step
step
follow c a
step
step
10-20. step
"""


def test_a_request_may_keep_its_state_slot_while_it_waits_for_a_prefetch(tmp_path):
    (tmp_path / "t").write_text(WAITS_FOR_A_PREFETCH)
    done = kvcheck(tmp_path, "replay", "t", LATEST)
    assert done.returncode == 0, done.stdout + done.stderr


def test_any_draws_other_features_beside_the_named_one(tmp_path):
    search = "--layer", "scheduler", "--variant", "single", "--page-size", 2, "--steps", 500
    run = "run", LATEST, *search, "--seed", 1, "-o", "core=python", "--feature"
    alone, beside = (kvcheck(tmp_path, *run, each).report for each in ("host", "host,any"))
    in_flight = "request ends with a step in flight"
    assert alone["situations"].get(in_flight, 0) == 0 < beside["situations"][in_flight]
    assert beside["situations"]["copy from the host"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("part", ["features-put-back", "transfer"])
def test_planted_faults_are_red(part):
    lines = output_of("benchmarks/scheduler_changes.py", "sglang", part)
    assert {line.split()[0] for line in lines} == {"right"}


def test_states_and_drafts_hold_without_mixed_chunks(tmp_path):
    features = "--feature", "mamba,speculation,overlap", "-o", "enable_mixed_chunk=false"
    search = "--layer", "scheduler", "--page-size", 2, "--steps", 900, "--seed", 1
    report = kvcheck(tmp_path, "run", LATEST, *features, *search).report
    assert all("tight for it" in finding["places"][0] for finding in report["findings"])
    for situation in ("drafts accepted", "drafts rejected", "prompt that starts from a state"):
        assert report["situations"][situation] > 0
