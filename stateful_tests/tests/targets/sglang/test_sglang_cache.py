"""The cache layer of each SGLang release, against what docs/findings.md says is wrong in it."""

import json
import subprocess
import time

import pytest

from command_line import COMMAND, ENVIRONMENT, ROOT, kvcheck, output_of

pytestmark = [pytest.mark.sglang, pytest.mark.slow]

RELEASES = ["0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1"]
LATEST = f"sglang=={RELEASES[-1]}"
TESTS = ROOT / "stateful_tests"
SEED = 1

# A pinned trace, then the first and the last release in which it shows its finding.
KNOWN = {
    "all-swa-finish-past-the-window": ("0.5.18", "1.0.1"),
    "checkpoint-owns-twice": ("0.5.18", "0.5.22"),
    "checkpoint-over-a-tombstone": ("0.5.18", "0.5.19"),
    "checkpoint-over-another": ("0.5.18", "0.5.22"),
    "all-swa-retract-past-the-window": ("0.5.18", "0.5.19"),
    "all-swa-abort-past-the-floor": ("0.5.18", "0.5.20"),
    "all-swa-retract-shielded": ("0.5.18", "0.5.19"),
    "finish-in-a-group": ("0.5.18", "0.5.19"),
    "duplicates-below-the-floor": ("0.5.18", "0.5.19"),
    "chunk-release-below-the-floor": ("0.5.18", "0.5.18"),
    "all-swa-abort": ("0.5.18", "1.0.1"),
}
# No release may show these. The first two upload a few numbers from pageable memory.
FALSE_ALARMS = ["reserve-drafts", "prefill-one-token", "bigram-checkpoint-on-the-rust-core"]
# The latest release has one fault, which direct/cache_all_swa.py confirms. It shows under the
# other names only when another request has cached the same tokens, which a short search may miss.
CACHES_FREED_SLOTS = "pure-swa", "page.owned_twice", "release_kv_cache"
CONFIRMED = {CACHES_FREED_SLOTS} | {
    ("pure-swa", name, operation)
    for name in ("page.free_twice", "page.freed_while_held", "contract.broken")
    for operation in ("release_kv_cache", "free_group_end")  # A group puts the free off.
}


def search_until(folder, release, trace_pattern, *narrowing):
    """Stopped at the first such trace, so that a generous budget costs nothing."""
    arguments = f"run sglang=={release} --layer cache --steps 30000 --seed {SEED} --json r.json"
    command = [*COMMAND, *arguments.split(), *narrowing]
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT) as search:
        try:
            while search.poll() is None and not any(folder.glob(f"kvcheck-out/{trace_pattern}")):
                time.sleep(0.2)
        finally:
            search.terminate()
    return json.loads((folder / "r.json").read_text())["findings"]


def matching(findings, **keys):
    return [finding for finding in findings if finding.items() >= keys.items()]


def serious(findings):
    return {
        (finding["variant"], finding["property"], finding["operation"])
        for finding in findings
        if finding["category"] in ("corruption", "crash", "contract")
    }


def test_the_search_finds_the_double_ownership(tmp_path):
    findings = search_until(tmp_path, "0.5.20", "page.owned_twice-*-hybrid-*.trace")
    found = matching(findings, property="page.owned_twice", variant="hybrid")
    assert found
    assert found[0]["operation"] == "cache_unfinished_req"
    assert found[0]["steps"] <= 6


def test_the_search_finds_duplicates_freed_below_the_floor(tmp_path):
    findings = search_until(tmp_path, "0.5.19", "contract.broken-*-hybrid-*.trace")
    found = matching(findings, category="contract", variant="hybrid")
    assert found
    assert "_apply_cache_action" in found[0]["differences"][0]["subject"]
    assert found[0]["differences"][0]["expected"] == "swa.peer_mapped"


@pytest.mark.parametrize("core", ["python", "rust"])
def test_the_latest_release_has_no_unconfirmed_finding(core, tmp_path):
    arguments = f"--layer cache --steps 6000 --seed {SEED} -o core={core}"
    done = kvcheck(tmp_path, "run", LATEST, *arguments.split())
    assert done.returncode == 1, done.stderr
    assert serious(done.report["findings"]) <= CONFIRMED
    assert done.report["target_details"]["core"] == [core]


def test_the_search_finds_what_is_confirmed_in_the_latest_release(tmp_path):
    findings = search_until(tmp_path, RELEASES[-1], "page.owned_twice-*", "--variant", "pure-swa")
    assert {CACHES_FREED_SLOTS} <= serious(findings) <= CONFIRMED


@pytest.mark.parametrize("release", RELEASES)
def test_the_table_of_findings(release):
    traces = [TESTS / f"traces/{name}.trace" for name in (*KNOWN, *FALSE_ALARMS)]
    assert output_of("support/replay_many.py", f"sglang=={release}", *traces) == [
        name
        for name, (first, last) in KNOWN.items()
        if RELEASES.index(first) <= RELEASES.index(release) <= RELEASES.index(last)
    ]


def checkpoint_output(ending, peerless):
    return [
        "10 tokens: pages free twice []",
        "11 tokens: pages free twice [1, 2]",
        "12 tokens: pages free twice []",
        f"over a tombstone: {ending}",
        "over another's checkpoint: failed an assertion",
        f"peerless slots freed on both sides: {peerless}",
    ]


DIRECT = {
    ("all_swa", "1.0.1"): [
        "prefill-aware: cached and free [], free twice []",
        "over cached tokens: cached and free [], free twice [3, 4, 5]",
        "over cached tokens in the same slots: cached and free [3, 4, 5], free twice []",
        "alone: cached and free [3, 4, 5], free twice []",
        "evict failed an assertion: cached and free [3, 4, 5, 6, 7, 8], free twice [3, 4, 5]",
    ],
    ("waits", "1.0.1"): [
        "speculative decode: none",
        "all-SWA release: index in swa.py free",
    ],
    ("checkpoint", "0.5.20"): checkpoint_output("returned", peerless=0),
    ("checkpoint", "0.5.19"): checkpoint_output("failed an assertion", peerless=8),
    ("all_swa_retract", "0.5.19"): [
        "prefill_aware=False, decodes=2: +2 slots",
        "prefill_aware=False, decodes=3: +3 slots",
        "prefill_aware=True, decodes=1: -1 slots",
    ],
    ("all_swa_retract", "0.5.20"): [
        "prefill_aware=False, decodes=2: +0 slots",
        "prefill_aware=False, decodes=3: +1 slots",
        "prefill_aware=True, decodes=1: +0 slots",
    ],
    ("release", "0.5.18"): [
        "SWAChunkCache: 4 of 6 freed slots had no peer",
        "SWARadixCache: 4 of 6 freed slots had no peer",
        "UnifiedRadixCache: 4 of 6 freed slots had no peer",
    ],
    ("decode_tail", "1.0.1"): [
        f"{case}, in use and free 0, all free once True"
        for case in (
            "16 tokens, bigram=False: peers from 8, cached 16, reused 16",
            "16 tokens, bigram=True: peers from 8, cached 12, reused 8",
            "17 tokens, bigram=True: peers from 8, cached 16, reused 16",
            "11 tokens, bigram=False: peers from 4, cached 8, reused 4",
        )
    ],
}


@pytest.mark.parametrize(("script", "release"), DIRECT)
def test_findings_are_confirmed_by_calling_sglang_directly(script, release):
    assert output_of(f"direct/cache_{script}.py", f"sglang=={release}") == DIRECT[script, release]


def test_variants_that_lack_the_chosen_cache_are_left_out(tmp_path):
    done = kvcheck(tmp_path, "run", LATEST, "--layer", "cache", "-o", "cache=unified", "--steps", 5)
    assert {entry["variant"] for entry in done.report["configurations"]} == {"hybrid", "single"}


def test_a_replay_says_which_core_ran(tmp_path):
    done = kvcheck(
        tmp_path, "replay", TESTS / "traces/checkpoint-owns-twice.trace", "sglang==0.5.23"
    )
    assert done.stdout.splitlines() == ["Caches: UnifiedRadixCache", "Core: rust", "PASSED"]
    assert done.report["target_details"]["core"] == ["rust"]


def test_an_old_release_has_only_its_allocator_checked(tmp_path):
    refused = kvcheck(tmp_path, "run", "sglang==0.5.13", "--layer", "cache")
    assert refused.returncode == 2
    assert "caches only from 0.5.18 on" in refused.stderr
    done = kvcheck(tmp_path, "run", "sglang==0.5.13", "--steps", 1, "--seed", SEED)
    assert "Not checked: the cache layer" in done.stdout
    assert {entry["layer"] for entry in done.report["configurations"]} == {"allocator"}
