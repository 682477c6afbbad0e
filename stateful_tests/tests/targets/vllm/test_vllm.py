"""vLLM's real engine core: what is found in its releases, and in changes to the latest."""

import pytest

from checkout import Checkout
from command_line import ROOT, kvcheck, output_of
from faulty_vllm import PLANTED, POLICIES
from kvcheck.targets.loading.source import locate
from kvcheck.targets.vllm import PROJECT

pytestmark = pytest.mark.vllm

LATEST = "vllm==0.36.0"
TRACES = ROOT / "stateful_tests/traces/vllm"
LOAD_AFTER_A_HIT = "load that goes on from the cache"
HEADER = "kvcheck-trace 1\nlayer scheduler\nvariant single\npage-size 4\npages 16\n"

# In order. Each trace fails from the first of its two releases to the second.
RELEASES = ("0.19.1", "0.20.0", "0.21.0", "0.23.0", "0.24.0", "0.25.1", "0.26.0", "0.36.0")
SPANS = {
    "victim-keeps-its-hashes": ("0.19.1", "0.36.0"),
    "half-a-load-behind-a-window": ("0.19.1", "0.36.0"),
    "parked-loads-leave-no-room": ("0.23.0", "0.36.0"),
    "partial-hit-needs-more-blocks": ("0.36.0", "0.36.0"),
    "mamba-prompts-preempt-each-other": ("0.36.0", "0.36.0"),
    "load-reserves-for-drafts": ("0.36.0", "0.36.0"),
    "padded-drafts-exceed-the-budget": ("0.36.0", "0.36.0"),
    "window-given-up-in-flight": ("0.19.1", "0.25.1"),
    "load-into-a-block-in-flight": ("0.19.1", "0.23.0"),
    "window-charged-too-little": ("0.20.0", "0.20.0"),
    "window-charged-for-the-whole-prompt": ("0.19.1", "0.19.1"),
}
DIRECTLY = {
    "victim-keeps-its-hashes": "a starts at 20, though only 16 were computed",
    "half-a-load-behind-a-window": "a starts at 16, just behind a null block",
    "parked-loads-leave-no-room": "a never ends; b never ends",
    "partial-hit-needs-more-blocks": "a never ends",
    "mamba-prompts-preempt-each-other": "a never ends; b never ends",
    "load-reserves-for-drafts": "a never ends",
    "padded-drafts-exceed-the-budget": "b never ends",
    "window-charged-for-the-whole-prompt": "all is served",
}


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path, LATEST)


def found(done):
    return {(finding["property"], *finding["places"][:1]) for finding in done.report["findings"]}


def replay(tmp_path, text, *arguments):
    (tmp_path / "t").write_text(text)
    return kvcheck(tmp_path, "replay", "t", *arguments)


@pytest.mark.parametrize(
    "release",
    [r if r in ("0.19.1", "0.36.0") else pytest.param(r, marks=pytest.mark.slow) for r in RELEASES],
)
def test_each_known_fault_shows_in_its_releases_alone(release):
    shown = output_of("support/replay_many.py", f"vllm=={release}", *TRACES.glob("*.trace"))
    assert set(shown) == {name for name, (first, last) in SPANS.items() if first <= release <= last}


def test_those_of_the_latest_are_confirmed_with_no_oracle():
    said = output_of("direct/vllm_core.py", LATEST, *(TRACES / f"{n}.trace" for n in DIRECTLY))
    assert said == [f"{name}: {story}" for name, story in DIRECTLY.items()]


def test_only_a_releases_python_is_kept():
    files = locate(PROJECT, LATEST).package.rglob("*")
    assert {path.suffix for path in files if path.is_file()} == {".py"}


def test_a_search_exercises_every_feature_and_raises_no_false_alarm(tmp_path):
    done = kvcheck(tmp_path, "run", LATEST, "--steps", 18000, "--seed", 1, "--html", "report.html")
    assert done.report["not_exercised"] == {}, done.stderr
    missed = {name for name, count in done.report["situations"].items() if not count}
    # vLLM's core does neither of the first two. The third is rare, and has a test of its own.
    assert missed <= {"request refused", "request shed", LOAD_AFTER_A_HIT}
    for finding in done.report["findings"]:
        [story] = output_of("direct/vllm_core.py", LATEST, tmp_path / finding["trace"])
        assert not story.endswith("all is served")


def test_a_load_goes_on_from_the_cache_and_then_from_where_it_failed(checkout, tmp_path):
    header = f"{HEADER}feature transfer\nsetting kv_load_failure_policy=recompute\n"
    steps = "submit a 0*5\nstep\nsubmit b 0*21 remote=20\nstep\nland b arrives=half\n6-9. step"
    assert replay(tmp_path, header + steps, LATEST).returncode == 0
    checkout.edit(
        "v1/core/sched/scheduler.py", "num_computed_tokens = valid_prefix_tokens", "priority = 0"
    )
    done = replay(tmp_path, header + steps, ".")
    assert "# load b[4:20]" in done.stdout
    assert done.report["findings"][0]["differences"][0]["position"] == 12


@pytest.mark.parametrize(
    ("fault", "arguments", "name"),
    [
        ("local-chunk-freed-a-token-early", "--feature none -o model=chunked-local", "page."),
        ("state-hit-in-same-step", "--feature mamba", "data.wrong"),
        pytest.param(
            "lookahead-hash-drops-salt",
            "--feature speculation -o method=eagle",
            "data.wrong",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "load-cached-before-arrival", "--feature transfer", "data.wrong", marks=pytest.mark.slow
        ),
    ],
)
def test_a_planted_fault_is_red_against_the_base(fault, arguments, name, checkout, tmp_path):
    checkout.apply(PLANTED[fault])
    search = "--variant", "hybrid", "--page-size", 2, "--steps", 2500, "--seed", 1
    done = kvcheck(tmp_path, "run", ".", "--base", LATEST, *search, *arguments.split())
    assert done.returncode == 1, done.stderr
    assert any(finding[0].startswith(name) for finding in found(done))


def test_a_correct_change_of_policy_is_green(checkout, tmp_path):
    checkout.apply(POLICIES["preempt-next-in-line"])
    done = kvcheck(tmp_path, "run", ".", "--base", LATEST, "--steps", 3000, "--seed", 1)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_count_that_no_holder_explains_shows_in_the_step_that_made_it(checkout, tmp_path):
    with checkout.own("v1/core/block_pool.py").open("a") as file:
        file.write("touch = BlockPool.touch\n")
        file.write("BlockPool.touch = lambda self, blocks: touch(self, [*blocks, *blocks])\n")
    steps = "submit a 0*9\nstep\nsubmit b 0*9 new=5\nstep"
    assert [name for name, _ in found(replay(tmp_path, HEADER + steps, "."))] == ["page.miscounted"]


def test_the_workers_tables_are_those_that_it_was_sent(checkout, tmp_path):
    checkout.edit("v1/core/sched/scheduler.py", "allow_none=True)", "allow_none=True) and None")
    done = replay(tmp_path, f"{HEADER}submit a 0*4 new=3\nstep\nstep", ".")
    assert found(done) == {("input.wrong", "lengths")}


def test_a_scheduler_that_does_not_compile_is_not_a_pass(checkout, tmp_path):
    checkout.own("v1/core/sched/async_scheduler.py").write_text("def (")
    done = kvcheck(tmp_path, "run", ".")
    assert (done.returncode, "SyntaxError" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o max_num_seq=2", "did you mean max_num_seqs"),
        ("-o model=large", "must be one of two-windows"),
        ("-o max_model_len=long", "a whole number above 0"),
        ("-o watermark=high", "watermark: Input should be a valid number"),
        ("--layer cache", "does not drive its cache layer"),
        # From `VllmConfig.__post_init__`, and from the rules for a Mamba model.
        ("--feature speculation -o method=eagle -o max_num_batched_tokens=1 -o max_num_seqs=1 "
         "-o enable_chunked_prefill=true", "does not have enough slots"),
        ("--feature mamba -o prefix_cache_retention_interval=32", "for Mamba and hybrid Mamba"),
    ],
)  # fmt: skip
def test_what_cannot_be_served_is_an_error_with_its_cause(arguments, cause, tmp_path):
    done = kvcheck(tmp_path, "run", LATEST, *arguments.split())
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_the_default_search_finds_the_wrong_read_under_priorities(tmp_path):
    done = kvcheck(tmp_path, "run", LATEST, "--seed", 1)
    assert ("data.wrong", "full attention, freed in _preempt_request") in found(done)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "mended", "name", "place"),
    [
        ("0.25.1", "0.26.0", "page.freed_while_held", "KV pool"),
        ("0.23.0", "0.24.0", "page.owned_twice", "load, taken in schedule"),
        ("0.20.0", "0.21.0", "crash.exception", "Cannot get"),
        ("0.19.1", "0.20.0", "stall.waiting", "waiting, well within the context"),
    ],
)
def test_a_search_finds_what_the_next_release_mended(old, mended, name, place, tmp_path):
    search = "--base", f"vllm=={mended}", "--steps", 30_000, "--seed", 1
    done = kvcheck(tmp_path, "run", f"vllm=={old}", *search)
    assert any(finding[0] == name and place in finding[1] for finding in found(done))
