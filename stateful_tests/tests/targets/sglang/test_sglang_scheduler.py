"""SGLang's real scheduler: what is found in its releases, and in changes to the latest."""

import subprocess
import sys
from itertools import groupby

import pytest

from checkout import Checkout
from command_line import ENVIRONMENT, ROOT, kvcheck, output_of
from faulty_sglang_scheduler import PLANTED
from kvcheck.layers.trace_format import read_trace

pytestmark = pytest.mark.sglang

LATEST = "sglang==1.0.1"
TRACES = ROOT / "stateful_tests/traces/sglang-scheduler"
LAYER = "--layer", "scheduler", "--seed", 1
ONE_SHAPE = *LAYER, "--variant", "single", "--page-size", 1, "-o", "core=python"
HEADER = "kvcheck-trace 1\nlayer scheduler\nvariant single\npage-size 1\npages 32\n"
SCHEDULER = "srt/managers/scheduler.py"

STALLS = {"prompt-nearly-fills-the-pool", "prompt-above-the-swa-pool", "chunk-keeps-its-window"}
STALLS |= {"abort-lost-in-a-pause"}
EARLY = "answer-before-the-prompts-end"
CUT = "two-prompts-cut-by-the-swa-pool"
SHOWN = {
    "0.5.20": {*STALLS, "short-checkpoint", "output-after-a-refusal", EARLY, CUT},
    "0.5.21": {*STALLS, "short-checkpoint", "output-after-a-refusal", CUT},
    "0.5.22": {*STALLS, "short-checkpoint", CUT},
    "0.5.23": {*STALLS, CUT},
    "1.0.1": {*STALLS, "ignore-eos-is-never-admitted"},
}
DIRECTLY = {
    CUT: "a is answered after 3 of its 4 tokens",
    EARLY: "b is answered after 12 of its 13 tokens",
    "abort-lost-in-a-pause": "a finished; b finished",
    "short-checkpoint": "SGLang raises: pool memory leak detected",
    "output-after-a-refusal": "a refused, then gets a token",
}
RELEASES = [
    r if r in ("0.5.20", "1.0.1") else pytest.param(r, marks=pytest.mark.slow) for r in SHOWN
]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path, LATEST)


def plant(checkout, name):
    checkout.apply(PLANTED[name])


def replay(tmp_path, text, *arguments):
    (tmp_path / "t").write_text(text)
    return kvcheck(tmp_path, "replay", "t", *arguments)


def properties(done):
    return {finding["property"] for finding in done.report["findings"]}


@pytest.mark.parametrize("release", RELEASES)
def test_the_known_faults_show_also_after_a_cache_has_had_the_process(release):
    """A cache's trace stands between the others, since the two layers share SGLang's settings."""
    first, *rest = sorted(TRACES.glob("*.trace"))
    traces = first, TRACES.parent / "prefill-one-token.trace", *rest
    shown = set(output_of("support/replay_many.py", f"sglang=={release}", *traces))
    assert shown - {"prefill-one-token"} == SHOWN[release]


@pytest.mark.slow
@pytest.mark.parametrize("release", SHOWN)
def test_they_are_confirmed_with_no_oracle(release):
    traces = [TRACES / f"{name}.trace" for name in SHOWN[release]]
    said = output_of("direct/scheduler.py", f"sglang=={release}", *traces)
    assert said == [f"{name}: {DIRECTLY.get(name, 'a never ends')}" for name in SHOWN[release]]


def test_a_verdict_does_not_lean_on_sglangs_idle_check(tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE", "0")
    done = kvcheck(
        tmp_path, "replay", TRACES / "short-checkpoint.trace", "sglang==0.5.20", cold=True
    )
    assert properties(done) == {"page.freed_while_held"}


@pytest.mark.parametrize("allocator", ["sglang", "kvpool"])
def test_the_latest_release_only_stalls_where_a_pool_is_tight(allocator, tmp_path):
    shape = "--variant", "hybrid", "--page-size", 1, "--page-size", 4, "--feature", "overlap"
    done = kvcheck(
        tmp_path, "run", LATEST, *LAYER, *shape, "-o", f"allocator={allocator}", "--steps", 900
    )
    assert done.report["not_exercised"] == {}, done.stderr
    assert all("tight for it" in finding["places"][0] for finding in done.report["findings"])
    assert done.report["launches"] > done.report["steps"]
    assert done.report["situations"]["request ends with a step in flight"] > 0


def test_the_drop_in_has_no_decode_server(tmp_path):
    run = "run", LATEST, *LAYER, "--variant", "hybrid", "--page-size", 2, "-o", "allocator=kvpool"
    done = kvcheck(tmp_path, *run, "--feature", "transfer")
    assert (done.returncode, "no transfer feature" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("feature", ["", "feature overlap\n"])
def test_a_wait_in_the_loop_is_a_finding_and_that_for_the_result_is_not(
    feature, checkout, tmp_path
):
    old = "        batch.prepare_for_decode()\n        return batch"
    checkout.edit(SCHEDULER, old, f"        batch.seq_lens.max().item()\n{old}")
    done = replay(tmp_path, f"{HEADER}{feature}submit a 0*4 new=4\n2-9. step", ".")
    [finding] = done.report["findings"]
    assert finding["places"] == [
        "scheduler.py in update_running_batch: batch.seq_lens.max().item()"
    ]


def test_a_loop_that_returns_is_a_finding(checkout, tmp_path):
    source = checkout.own(SCHEDULER).read_text()
    checkout.own(SCHEDULER).write_text(source.replace("self.on_idle()", "return"))
    assert properties(replay(tmp_path, f"{HEADER}step", ".")) == {"crash.exception"}


def test_admission_that_does_not_compile_is_not_a_pass(checkout, tmp_path):
    checkout.own("srt/managers/scheduler_components/prefill_admission.py").write_text("def (")
    done = kvcheck(tmp_path, "run", ".", "--steps", 600)
    assert (done.returncode, "SyntaxError" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("broken_by", "named"),
    [("launches_before_result", "with overlap"), ("enable_mixed_chunk", "enable_mixed_chunk=true")],
)
def test_a_start_up_that_breaks_on_one_switch_is_not_a_pass(broken_by, named, checkout, tmp_path):
    old = "        self.init_startup_timing_summary()"
    checkout.edit(SCHEDULER, old, f"        assert not get_schedule().{broken_by}, 'Oops'\n{old}")
    done = kvcheck(tmp_path, "run", ".", *LAYER, "--variant", "single", "--page-size", 1)
    assert (done.returncode, named in done.stderr, "Oops" in done.stderr) == (2, True, True)


def test_against_the_base_a_new_fault_is_red_and_the_old_stalls_are_not(checkout, tmp_path):
    plant(checkout, "abort-misses-fresh-prefill")
    done = kvcheck(tmp_path, "run", ".", "--base", LATEST, *ONE_SHAPE, "--steps", 3000)
    assert (done.returncode, properties(done)) == (1, {"stall.abort"}), done.stderr
    assert "  # admit a[" in done.stdout


@pytest.mark.slow
def test_a_change_that_makes_an_old_stall_far_commoner_is_red(checkout, tmp_path):
    old = "    def _get_new_batch_prefill_raw("
    longest = "len(r.origin_input_ids) + r.sampling_params.max_new_tokens"
    never = f"any({longest} + 16 > self.max_total_num_tokens for r in self.waiting_queue)"
    checkout.edit(
        SCHEDULER,
        old,
        f"    def _get_new_batch_prefill_raw(self, **k):\n"
        f"        return (None, k['running_batch']) if {never} else self._admit(**k)\n\n"
        "    def _admit(",
    )
    shape = *LAYER, "--variant", "single", "--page-size", 4, "-o", "core=python"
    done = kvcheck(tmp_path, "run", ".", "--base", LATEST, *shape, "--steps", 4000)
    [commoner] = [finding for finding in done.report["findings"] if finding["commoner"]]
    assert kvcheck(tmp_path, "replay", commoner["trace"], ".").returncode == 1
    assert kvcheck(tmp_path, "replay", commoner["trace"], LATEST).returncode == 0


@pytest.mark.slow
def test_a_baseline_accepts_the_stalls_and_no_new_fault(checkout, tmp_path):
    shape = *LAYER, "--variant", "single", "--page-size", 16, "-o", "core=python", "--steps", 2500
    shape += "--feature", "none"  # The planted fault does not show under overlap.
    assert kvcheck(tmp_path, "run", ".", *shape).returncode == 1
    assert kvcheck(tmp_path, "run", ".", *shape, "--update-baseline").returncode == 0
    assert kvcheck(tmp_path, "run", ".", *shape).returncode == 0
    plant(checkout, "flush-right-after-prefill")
    assert kvcheck(tmp_path, "run", ".", *shape).returncode == 1


@pytest.mark.slow
def test_the_pytest_plugin_has_the_layer(checkout, tmp_path):
    plant(checkout, "eos-test-overwrites-stop-token")
    suite = (
        'kvcheck.suite(".", layer="scheduler", variant="single", page_size=1, steps=1200, seed=1)'
    )
    (tmp_path / "test_kv.py").write_text(f"import kvcheck\ntest_kv = {suite}")
    command = [sys.executable, "-m", "pytest", "-p", "kvcheck.pytest_plugin", "test_kv.py"]
    done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, "CORRUPTION: output.wrong" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("schedule_policy=best", "cannot be 'best': it is one of lpm"),
        ("chunked_prefill_size=many", "chunked_prefill_size cannot be 'many'"),
        ("chunked_prefill_size=6", "SGLang's start-up refuses it"),
    ],
)
def test_a_bad_setting_is_an_error_with_its_cause(option, cause, tmp_path):
    done = kvcheck(tmp_path, "run", LATEST, *LAYER, "--page-size", 4, "-o", option)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [("run sglang==0.5.13", "only from 0.5.20 on"), ("explore", "too many states")],
)
def test_where_there_is_no_such_layer_it_says_why(words, cause, tmp_path):
    done = kvcheck(tmp_path, *words.split(), "--layer", "scheduler")
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_a_search_finds_the_known_faults_unaided(tmp_path):
    done = kvcheck(tmp_path, "run", "sglang==0.5.20", *LAYER, "--steps", 8000, "--seed", 2)
    for name, place in (
        ("page.freed_while_held", "full pool"),
        ("stall.waiting", "waiting, with the full pool tight"),
        ("stall.waiting", "waiting, with the SWA pool tight"),
    ):
        found = [
            f for f in done.report["findings"] if f["property"] == name and place in f["places"][0]
        ]
        traces = [read_trace(tmp_path / finding["trace"]).trace for finding in found]
        assert min(len(list(groupby(trace.steps))) for trace in traces) <= 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    ["put-back --seed 2", "keep-one-more-window-page lines-moved --steps 12000 --seed 4"],
)
def test_changes_get_the_right_verdict(arguments):
    lines = output_of("benchmarks/scheduler_changes.py", "sglang", *arguments.split())
    assert {line.split()[0] for line in lines} == {"right"}
