"""The command line, end to end."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
import tomllib

import pytest

from command_line import COMMAND, ENVIRONMENT, ROOT, kvcheck
from kvcheck import cli

FAULTY = ["run", "faulty_engines:build", "--page-size", "2", "--seed", "1", "-o"]
REFUSED_DECODE = ROOT / "stateful_tests/traces/refused-decode.trace"


def found(done):
    return {(f["property"], f["operation"]) for f in done.report["findings"]}


def test_builtin_has_no_finding_and_a_seed_repeats(tmp_path, device):
    arguments = "run", "--steps", 1200, "--seed", 5, "--device", device
    first, second = kvcheck(tmp_path, *arguments), kvcheck(tmp_path, *arguments, cold=True)
    assert first.returncode == 0, first.stdout + first.stderr
    expected = {"format": 1, "target": "builtin", "device": device, "seed": 5, "steps": 1200}
    assert first.report.items() >= {**expected, "findings": []}.items()
    assert first.report["settles"] > 0
    assert first.report | {"seconds": 0} == second.report | {"seconds": 0}
    assert os.listdir(tmp_path) == ["report.json"]


def test_a_finding_is_printed_and_its_replay_command_works(tmp_path):
    done = kvcheck(tmp_path, *FAULTY, "fault=LeaksPeers", "--steps", 600, "--out", "my traces")
    assert done.returncode == 1
    finding = done.report["findings"][0]
    assert finding["category"] == "corruption"
    assert (finding["layer"], finding["variant"], finding["page_size"]) == (
        "allocator",
        "hybrid",
        2,
    )
    assert f"\n  {finding['steps']}. free_segments a[" in done.stdout
    where = {"tier": "device", "pool": "SWA", "page": 1, "request": None, "position": None}
    assert finding["differences"][0].items() >= (where | {"subject": "SWA page 1"}).items()
    line = next(line for line in done.stdout.splitlines() if "kvcheck replay" in line)
    words = shlex.split(line)[1:]
    assert words[1] == finding["trace"]
    again, mended = kvcheck(tmp_path, *words), kvcheck(tmp_path, *words[:2])
    assert (again.returncode, again.report["result"]) == (1, "FAILED")
    assert (mended.returncode, mended.stdout.splitlines()[-1]) == (0, "PASSED")


def test_the_search_outlives_its_target_and_no_finding_hides_another(tmp_path):
    faults = "fault=Segfaults+Hangs+Raises+Filters"
    done = kvcheck(tmp_path, *FAULTY, faults, "--steps", 1500, "--hang-seconds", 1)
    assert found(done) == {
        ("crash.died", "free_swa_segment"),
        ("crash.hang", "free_group_end"),
        ("crash.exception", "alloc_decode"),
        ("sync.host_wait", "free_segment"),
    }
    assert [finding["steps"] for finding in done.report["findings"]] == [2, 2, 2, 2]
    assert done.report["steps"] == 1500
    assert "killed by SIGSEGV" in done.stdout
    assert "\x1b" not in done.stdout
    assert "free_segment" not in {entry["command"] for entry in done.report["left_out"]}


def test_waste_fails_a_run_only_on_request(tmp_path):
    arguments = "run", "faulty_engines:build", "--page-size", 1, "--steps", 300, "--seed", 1
    quiet = kvcheck(tmp_path, *arguments, "-o", "fault=RefusesAnExactFit")
    assert (quiet.returncode, found(quiet)) == (0, {("refusal.needless", "alloc")})
    loud = kvcheck(tmp_path, *arguments, "-o", "fault=RefusesAnExactFit", "--fail-on-waste")
    assert loud.returncode == 1


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_long_run_shows_progress_and_ctrl_c_keeps_its_findings(tmp_path, jobs):
    arguments = [*FAULTY, "fault=Raises", "-n", jobs, "--seconds", "300", "--json", "report.json"]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        cwd=tmp_path,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("1 finding" in line for line in process.stderr)
        time.sleep(0.3)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does: the worker gets it too.
        output, errors = process.communicate(timeout=60)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (process.returncode, report["interrupted"]) == (1, True)
    assert [finding["property"] for finding in report["findings"]] == ["crash.exception"]
    assert (tmp_path / report["findings"][0]["trace"]).exists()
    assert "Interrupted" in output
    assert "Traceback" not in errors


def test_help_loads_nothing_heavy():
    script = "import sys, kvcheck.cli; print({'torch', 'numpy', 'hypothesis'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True)
    assert done.stdout == b"set()\n"


def test_replay_diverges_at_an_illegal_step(tmp_path):
    (tmp_path / "t").write_text(REFUSED_DECODE.read_text() + "free_full a[0:2]\n")
    done = kvcheck(tmp_path, "replay", "t")
    assert (done.returncode, done.report["diverged"]["step"]) == (2, 4)
    assert "DIVERGED at step 4 (t:13): a page still has peers" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --page-size 0", "--page-size: Expected `int` >= 1"),
        ("run --page-size four", "Invalid value for '--page-size'"),
        ("run --variant pure-swa --page-size 4", "pure-swa variant has page size 1"),
        ("run --variant both", "'both'"),
        ("run --device tpu", "'tpu'"),
        ("run --steps 0", "--steps: Expected `int` >= 1"),
        ("run --seconds nan", "--seconds: Expected `float` > 0"),
        ("run --steps 1 --seconds 1", "not both"),
        ("run -n 0", "--jobs: Expected auto or a number"),
        ("run -n auto -o contract=off", "did you mean contracts?"),
        ("run --json a --junit ./a", "each need a file of their own"),
        ("run --stpes 1", "--stpes"),
        ("run trtllm", "unknown target 'trtllm'"),
        ("run vllm", "vLLM is not installed"),
        ("run --fail-on-unexecuted", "needs --base"),
        ("run no_such_module:build", "No module named 'no_such_module'"),
        ("run faulty_engines:broken", "RuntimeError: no buffers"),
        ("run faulty_engines:build --variant single", "its factory returns None"),
        ("run faulty_engines:build -o colour=red", "no option 'colour'"),
        ("run -o contract=off", "did you mean contracts?"),
        ("run -o contracts=loud", "must be one of off, warn, strict"),
        ("run -o contracts", "NAME=VALUE"),
        ("run --out /dev/null/traces", "not a folder"),
        ("soak --pages 0", "--pages: Expected `int` >= 1"),
        ("soak --pages 9999999 --page-size 64", "at most 16,777,216 slots"),
        ("soak --variant single --swa-pages 2", "--swa-pages is for a hybrid"),
        ("explore --layer allocator --window 2", "--window is for a cache"),
        ("selftest --fault filter-put-bak", "did you mean filter-put-back?"),
        ("replay missing.trace", "cannot read missing.trace"),
    ],
)
def test_bad_usage_gets_one_line(arguments, cause, monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["kvcheck", *arguments.split()])
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    (line,) = capfd.readouterr().err.splitlines()
    assert stopped.value.code == 2
    assert cause in line


@pytest.mark.parametrize(
    "command",
    [[*COMMAND, "run", "--device", "cuda"], [ROOT / "ci/nightly"]],
    ids=["run", "nightly"],
)
def test_cuda_without_a_gpu_fails(command, tmp_path):
    hidden = {**ENVIRONMENT, "CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}
    done = subprocess.run(command, cwd=tmp_path, env=hidden, capture_output=True, text=True)
    assert done.returncode == 2
    assert "needs a GPU" in done.stderr.splitlines()[-1]


def test_it_tells_its_version(command):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert command("--version") in [(0, f"kvcheck {v}\n") for v in (version, "(not installed)")]
