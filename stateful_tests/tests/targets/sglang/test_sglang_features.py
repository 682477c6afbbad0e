"""SGLang's scheduler with recurrent state, sessions and drafts."""

import pytest

from command_line import ROOT, kvcheck, output_of

pytestmark = pytest.mark.sglang

LATEST = "sglang==1.0.1"
TRACES = sorted((ROOT / "stateful_tests/traces/sglang-features").glob("*.trace"))
DIRECTLY = {
    "aborted-turn-stays": "b is given tokens that its client never sent",
    "aborted-turn-with-a-state": "SGLang raises for a _VirtualNode",
    "close-frees-a-running-turn": "a is given tokens that its client never sent",
    "dfs-weight-meets-a-session": "SGLang raises for a _VirtualNode",
    "sessions-hold-every-row": "c never ends",
    "sessions-pin-the-pool": "c never ends",
    "state-off-the-page-grid": "c starts at 12 from the state after 15",
    "state-past-a-mixed-decode": "c starts at 3 from the state after 4",
    "turn-reads-past-the-drafts": "b reads an unwritten slot at 6",
}


def test_the_known_faults_show():
    assert set(output_of("support/replay_many.py", LATEST, *TRACES)) == set(DIRECTLY)


@pytest.mark.slow
def test_they_are_confirmed_with_no_oracle():
    said = output_of("direct/scheduler_features.py", LATEST, *TRACES)
    assert dict(line.split(": ") for line in said) == DIRECTLY


def test_states_and_drafts_hold_without_mixed_chunks(tmp_path):
    features = "--feature", "mamba,speculation,overlap", "-o", "enable_mixed_chunk=false"
    search = "--layer", "scheduler", "--page-size", 2, "--steps", 900, "--seed", 1
    report = kvcheck(tmp_path, "run", LATEST, *features, *search).report
    assert all("tight for it" in finding["places"][0] for finding in report["findings"])
    for situation in ("drafts accepted", "drafts rejected", "prompt that starts from a state"):
        assert report["situations"][situation] > 0
