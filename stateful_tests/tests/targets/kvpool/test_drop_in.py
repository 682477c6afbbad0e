"""kvpool under SGLang's own caches, and the benchmark that compares the two."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from command_line import ENVIRONMENT, ROOT, kvcheck

pytestmark = pytest.mark.sglang

LATEST = "sglang==1.0.1"


def test_sglangs_caches_accept_it(tmp_path):
    done = kvcheck(
        tmp_path,
        "run",
        LATEST,
        "--layer=cache",
        "-o",
        "allocator=kvpool",
        "--steps=3000",
        "--seed=1",
    )
    assert (done.returncode, done.report["steps"]) == (0, 3000)
    for finding in done.report["findings"]:  # SGLang's decode server loses some reuse.
        assert finding["category"] == "waste"
        assert kvcheck(tmp_path, "replay", finding["trace"], LATEST, *ITS_OWN).returncode == 1


ITS_OWN = "-o", "allocator=sglang", "--fail-on-waste"
LEVEL, DEBUG = "SGLANG_INVARIANT_CHECK", "SGLANG_DEBUG_MEMORY_POOL"
EVERY_EMPTY_FREE = """
for empty in torch.empty(0), torch.empty(0, dtype=torch.bool), torch.empty(0, 2):
    for each in pool, pool.full_attn_allocator, pool.swa_attn_allocator:
        each.free(empty), each.free_full(empty)
        each.free_segment(empty, start_pos=1), each.free_segments([(empty, 1)])
        each.free_full_segments([(empty, 1)])
    pool.free_swa(empty), pool.free_swa_segment(empty, start_pos=1)
    pool.free_full_segment(empty, start_pos=1)
    pool.set_full_to_swa_mapping(empty, empty), pool.clear_full_to_swa_mapping(empty)
"""
IN_A_GROUP = "pool.free_group_begin(); pool.clear_full_to_swa_mapping(x); "
RESIZE = "pool.resize(Config(full_max_total_num_tokens=13, swa_max_total_num_tokens=8))"
# The environment, calls on three held pages `x`, and what kvpool raises. None: it ends as SGLang's.
CASES = [
    ({}, EVERY_EMPTY_FREE, None),
    ({}, "pool.free_group_end()", None),
    ({}, "pool.full_attn_allocator.free_segment(x, start_pos=0); pool.free_swa(x)", None),
    ({}, "pool.full_attn_allocator.free(x); pool.free_swa_segment(x, start_pos=0)", None),
    ({}, IN_A_GROUP + "pool.full_attn_allocator.free(x)", None),
    ({}, IN_A_GROUP + "pool.full_attn_allocator.free(x); pool.free_group_end()", None),
    ({}, IN_A_GROUP + "pool.swa_attn_allocator.free(x)", "inside a group"),
    ({}, "pool.full_attn_allocator.free_group_begin()", "a free group of one pool"),
    ({}, RESIZE, None),
    ({}, f"{RESIZE}; pool.full_attn_allocator.free(pool.full_attn_allocator.alloc(12))", None),
    ({}, "pool.free_segment(x[2:6], start_pos=0)", "segment.in_order"),
    ({}, "pool.free(x); pool.free(x)", "pool.page_held"),
    ({}, "pool.free_full(x)", "swa.peer_released"),
    ({LEVEL: "0"}, "pool.free_segment(x[2:6], start_pos=0)", None),
    ({LEVEL: "0"}, "pool.free_full(x)", None),
    ({LEVEL: "1"}, "pool.free_full(x)", None),
    ({LEVEL: "1"}, "pool.free_swa(x); pool.free_segment(x, start_pos=0)", "[swa.peer_mapped]"),
    ({LEVEL: "2"}, "pool.free_full(x)", "[swa.peer_released]"),
    ({}, f"import os; os.environ['{LEVEL}'] = '1'; pool.free_full(x)", None),
    ({DEBUG: "1"}, "pool.free_swa_segment(x, start_pos=0)", None),
    (
        {DEBUG: "1", LEVEL: "0"},
        "pool.full_to_swa_index_mapping[x[1]] = x[8]; pool.free_swa_segment(x, start_pos=0)",
        "swa pages do not match the mapped pages",
    ),
]


@pytest.fixture(scope="module")
def outcomes():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    entry_point = project["entry-points"]["sglang.srt.plugins"]["kvpool"]
    cases = json.dumps([case[:2] for case in CASES])
    command = [
        sys.executable,
        ROOT / "stateful_tests/direct/drop_in.py",
        LATEST,
        entry_point,
        cases,
    ]
    return json.loads(subprocess.check_output(command, env=ENVIRONMENT, text=True))


def test_it_agrees_with_sglangs_allocator_or_raises(outcomes):
    for (_, calls, error), (theirs, ours) in zip(CASES, outcomes["cases"], strict=True):
        if error is None:
            assert (type(ours), ours) == (list, theirs), calls
        else:
            assert error in ours, calls


def test_the_plugin_installs_it_only_on_request(outcomes):
    assert outcomes["plugin"] == [
        "sglang.srt.mem_cache.allocator.swa",
        "SystemExit: KVPOOL_SGLANG must be 1 or 0, not 'maybe'",
        "kvpool.sglang",
        "kvpool.sglang",
    ]


def test_start_up_says_whether_it_is_in_use_and_fails_where_it_is_bypassed(outcomes):
    ours, one_pool, bypassed, unified = outcomes["start-up"]
    assert (ours, one_pool) == (True, True)
    assert "for which SGLang builds SWATokenToKVPoolAllocator" in bypassed
    assert "does not support --enable-unified-memory" in unified
    assert outcomes["logged"] == [
        "kvpool is the KV allocator: numpy back end, contracts strict",
        "kvpool is not in use: this model has one pool, and gets PagedTokenToKVPoolAllocator",
    ]


def test_it_refuses_what_it_lacks(outcomes):
    causes = "disaggregation", "writing rows"
    assert all(cause in text for cause, text in zip(causes, outcomes["refused"], strict=True))


def test_no_operation_takes_more_launches_than_sglangs():
    script = ROOT / "impl/benchmarks/against_sglang.py"
    with TemporaryDirectory() as folder:
        command = [sys.executable, script, "--only-count", "--json", f"{folder}/b.json"]
        subprocess.run([*command, "--page-size=1", "--page-size=16"], env=ENVIRONMENT, check=True)
        rows = json.loads(Path(folder, "b.json").read_text())["rows"]
    assert len(rows) > 30
    assert [r for r in rows if r["launches"]["kvpool Triton"] > r["launches"]["SGLang"]] == []
    assert {row["syncs"][name] for row in rows for name in ("kvpool Triton", "kvpool torch")} == {0}


def test_it_is_refused_for_another_release(tmp_path):
    done = kvcheck(tmp_path, "run", "sglang==0.5.20", "--layer", "cache", "-o", "allocator=kvpool")
    assert done.returncode == 2
    assert "drop-in is for SGLang 1.0.1" in done.stderr


@pytest.mark.slow
def test_the_benchmark_runs_and_counts_fewer_launches_and_no_sync(tmp_path):
    command = [sys.executable, ROOT / "impl/benchmarks/against_sglang.py", "--short"]
    command += ["--page-size", "16", "--json", tmp_path / "b.json", "--plot", tmp_path / "b.png"]
    subprocess.run(command, env=ENVIRONMENT, check=True)
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    counted = {row["operation"]: row for row in rows if "launches" in row}
    assert (
        counted["cycle"]["launches"]["kvpool Triton"] == 4 < counted["cycle"]["launches"]["SGLang"]
    )
    assert counted["free"]["syncs"]["SGLang"] > counted["free"]["syncs"]["kvpool Triton"] == 0
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
