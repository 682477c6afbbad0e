"""FreeToken's own loop at the scheduler layer, against what docs/findings.md says of it."""

import pytest

from command_line import ROOT, kvcheck, output_of

LATEST = "freetoken==0.2.1"
FOLDER = ROOT / "stateful_tests/traces/freetoken-scheduler"
TRACES = sorted(FOLDER.glob("*.trace"))
OVERBOOKS, SHORT = "admission-counts-tokens", "answer-one-token-short"
pytestmark, slow = pytest.mark.freetoken, pytest.mark.slow


def search(folder, target, arguments):
    done = kvcheck(folder, "run", target, "--layer", "scheduler", *arguments.split())
    assert done.report, done.stderr
    return done.report


def properties(report):
    return {finding["property"] for finding in report["findings"]}


@pytest.mark.parametrize(
    "release",
    [LATEST, *(pytest.param(f"freetoken=={v}", marks=slow) for v in ("0.1.2", "0.1.3", "0.2.0"))],
)
def test_the_pinned_traces_show(release):
    assert len(TRACES) == 5
    assert output_of("support/replay_many.py", release, *TRACES) == [path.stem for path in TRACES]


@slow
@pytest.mark.parametrize(
    ("release", "shown", "lines"),
    [
        ("0.1.2", [OVERBOOKS, SHORT], ["7 of 8 tokens", "died"]),
        ("0.1.3", [SHORT], ["7 of 8 tokens", "both are served"]),
        ("0.2.0", [], ["8 of 8 tokens", "both are served"]),
    ],
)
def test_the_fixed_faults_show_where_freetokens_own_loop_has_them(release, shown, lines):
    target, traces = f"freetoken=={release}", sorted(FOLDER.glob("fixed/*.trace"))
    assert output_of("support/replay_many.py", target, *traces) == shown
    assert [line.split(":")[0] for line in output_of("direct/freetoken_fixed.py", target)] == lines


def test_freetokens_own_loop_dies_of_a_full_swa_pool_and_only_under_overlap():
    served = "idle check passes"
    exhausted = "RuntimeError('SWA pool exhausted: need 1, have 0') in alloc_swa"
    assert output_of("direct/freetoken_full_pool.py", LATEST) == [
        f"{lengths}: overlap: {outcome}; normal: {served}"
        for lengths, outcome in (
            ([6552], served),
            ([6553], exhausted),
            ([6554], served),
            ([12977], exhausted),
            ([6424, 256], "AssertionError() in __post_init__"),
        )
    ]


def test_a_fault_in_what_the_worker_is_sent_is_caught(tmp_path):
    arguments = "--variant single --page-size 1 -o cache=radix --steps 150 --seed 1"
    report = search(tmp_path, "faulty_freetoken:PlantedInTheLoop", arguments)
    assert "input.wrong" in properties(report)


def test_a_short_search_serves_every_configuration_with_no_false_alarm(tmp_path):
    report = search(tmp_path, "faulty_freetoken:Mended", "--steps 700 --seed 1")
    assert properties(report) == {"sync.host_wait"}
    served = [(c["variant"], c["page_size"]) for c in report["configurations"] if c["steps"]]
    assert sorted(served) == sorted(2 * [("hybrid", 1), ("single", 1), ("single", 4)])
    assert {each["operation"] for each in report["not_checked"]} == {"pause", "resume"}
    for situation in (
        "abort with a step in flight",
        "prompt in several chunks",
        "prompt that starts from the cache",
        "request finished",
        "request stopped",
        "engine at rest",
    ):
        assert report["situations"][situation], situation
