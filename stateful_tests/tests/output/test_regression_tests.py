"""An exported test of a cache or a scheduler fails where the fault is, and passes elsewhere."""

import subprocess
import sys
from pathlib import Path

import pytest

import pull_requests_sglang
import pull_requests_vllm
from checkout import Checkout
from command_line import ENVIRONMENT, ROOT

TRACES = ROOT / "stateful_tests/traces"
PASSES = "No fault showed."
HEADER = "kvcheck-trace 1\nvariant hybrid\npage-size 4\npages 12\nswa-pages 12\nwindow 6\n"


def endings(command, target, *traces):
    engine = "vllm" if "vllm" in target else "sglang"
    for trace in map(Path, traces):
        assert command("export", trace, engine, "--out", f"{trace.stem}.py") == (0, "")
        assert "kvcheck" not in Path(f"{trace.stem}.py").read_text()
    scripts = [f"{Path(trace).stem}.py" for trace in traces]
    runner = [sys.executable, ROOT / "stateful_tests/support/run_exported.py", target, *scripts]
    done = subprocess.run(runner, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def changed(folder, release, changes):
    Path(folder).mkdir()
    checkout = Checkout(Path(folder), release)
    for change in changes:
        checkout.apply(change)
    return folder


@pytest.mark.vllm
def test_vllm(command):
    steps = "submit a 0*17; 2-3. step; follow b a 1*1 stop=1; submit c 0*12 1*1; step; flush; pause"
    Path("hit").write_text(f"{HEADER}layer scheduler\n{steps.replace(';', chr(10))}")
    wrong_read = TRACES / "vllm/victim-keeps-its-hashes.trace"
    due = [PASSES, "AssertionError: a reads the wrong KV at position 16 in group 0"]
    assert endings(command, "vllm==0.36.0", "hit", wrong_read) == due
    bug = changed("vllm", "vllm==0.36.0", pull_requests_vllm.BUGS["window-hit-rounds-down"])
    assert "reads the wrong KV" in endings(command, f"./{bug}", "hit")[0]


@pytest.mark.sglang
def test_sglangs_scheduler_and_cache(command):
    steps = (
        "admit a 0*9; prefill a+9; checkpoint a; decode a:1; retract a; readmit a; prefill a+9; "
    )
    steps += "checkpoint a; reserve 2 a; commit a 2*1; finish a; admit b 0*8; prefill b+4; "
    steps += "checkpoint b; free_group_begin; abort b; free_group_end; evict swa=4"
    Path("cache").write_text(f"{HEADER}layer cache\n{steps.replace(';', chr(10))}")
    names = "short-checkpoint", "prompt-above-the-swa-pool", "abort-lost-in-a-pause"
    traces = [TRACES / f"sglang-scheduler/{name}.trace" for name in names]
    assert endings(command, "sglang==1.0.1", "cache", *traces) == [
        *(PASSES, PASSES),
        "AssertionError: ['a'] never end",
        "AssertionError: b still runs after its abort or its end",
    ]
    bug = changed("changed", "sglang==1.0.1", pull_requests_sglang.BUGS["split-up-release"])
    assert "full pages are free" in endings(command, bug, "cache")[0]


def test_text_from_a_trace_stays_text(command):
    setting = "setting schedule_policy=%27%29%0aimport%20x"
    Path("t").write_text(f"{HEADER}layer scheduler\n{setting}\nsubmit a 0*1")
    status, script = command("export t sglang")
    assert (status, "\nimport x" in script) == (0, False)
    compile(script, "s.py", "exec")


@pytest.mark.parametrize(
    ("text", "target", "cause"),
    [
        ("layer cache\nflush", "builtin", "give sglang or vllm as TARGET"),
        ("layer cache\nflush", "vllm", "does not drive vLLM's cache layer"),
        ("layer scheduler\nfeature mamba\nstep", "vllm", "the mamba feature does not export"),
        ("layer scheduler\nshows sync.host_wait\nstep", "sglang", "cannot observe sync.host_wait"),
    ],
)
def test_what_cannot_be_exported_gets_the_cause(command, text, target, cause):
    Path("t").write_text(HEADER + text)
    status, output = command("export t", target)
    assert (status, cause in output) == (2, True), output
