"""A pull request, from its git base to the debugger."""

import os
import shlex
import shutil
import subprocess

import pytest

from command_line import COMMAND, ENVIRONMENT, ROOT, kvcheck
from kvcheck.targets.loading.source import locate
from kvcheck.targets.vllm import PROJECT
from warm_start import run_module

pytestmark = pytest.mark.vllm

SEARCH = "--variant", "single", "--page-size", 4, "--feature", "none", "--steps", 300, "--seed", 1
POOL = "vllm/v1/core/block_pool.py"
TAKE = "        ret: list[KVCacheBlock] = self.free_block_queue.popleft_n(num_blocks)\n"
LEAK = TAKE + "        self.free_block_queue.popleft_n(min(1, self.get_num_free_blocks()))\n"
TRACE = "kvcheck-trace 1\nlayer scheduler\nvariant single\npage-size 4\npages 8\nsubmit a 0*3\nstep"


def git(folder, *words):
    who = "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "gc.auto=0"
    return subprocess.check_output(["git", *who, *words], cwd=folder, text=True).strip()


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    package = locate(PROJECT, "vllm==0.36.0").package
    shutil.copytree(package, folder / "vllm", ignore=shutil.ignore_patterns("_version.py"))
    git(folder, "init", "--quiet", "--initial-branch", "main")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message", "The base")
    return folder


@pytest.fixture
def clone(upstream, tmp_path):
    git(tmp_path, "clone", "--quiet", upstream, "clone")
    return tmp_path / "clone"


def edit(path, old, new):
    source = path.read_text()
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))
    return source[: source.index(old)].count("\n") + 1


def run(clone, *more):
    return kvcheck(clone.parent, "run", "clone", "--base", "origin/main", *SEARCH, *more)


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


SMALL_DEFAULT_BUDGET = """
from kvcheck import cli
from kvcheck.drivers import budget
from kvcheck.search.early_end import EarlyEnd

if __name__ == "__main__":
    budget.STEPS_PER_WEIGHT = 100
    {patch}
    cli.main()
"""


def run_without_a_budget(clone, patch=""):
    """In a new process, since one that has loaded the clone does not see later edits."""
    (clone.parent / "patched.py").write_text(SMALL_DEFAULT_BUDGET.format(patch=patch))
    words = "run", "clone", "--base", "origin/main", "--seed", 1, *SEARCH[:6]
    return kvcheck(clone.parent, *words, module="patched").report


def test_a_red_search_ends_early_and_one_that_proves_green_does_not(clone):
    edit(clone / POOL, TAKE, TAKE.replace("(num_blocks)", "(num_blocks + 0)"))
    green = run_without_a_budget(clone)
    at_once = "EarlyEnd.is_due = lambda self, report: setattr(report, 'has_ended_early', 1) or 1"
    assert run_without_a_budget(clone, at_once)["steps"] == green["steps"]

    edit(clone / POOL, "(num_blocks + 0)", "(num_blocks); 1 / 0")
    red = run_without_a_budget(clone)
    assert (green["findings"], len(red["findings"])) == ([], 1)
    assert red["steps"] < 1500 < green["steps"]  # It goes on for 1,000 after its first finding.


def test_a_bug_is_red_at_its_line_and_the_checkout_is_only_read(clone):
    line = edit(clone / POOL, TAKE, LEAK) + 1
    before = contents(clone)
    done = run(clone, "-n", 2)
    assert done.returncode == 1, done.stderr
    first = done.report["findings"][0]["source"][0]
    assert first == {"file": POOL, "line": line, "function": "BlockPool.get_new_blocks"}
    assert done.report["changes"] == {"lines": 1, "executed": 1, "missed": []}
    assert f"block_pool.py:{line} in" in done.stdout
    assert contents(clone) == before


def test_each_line_that_did_not_run_has_its_reason(clone):
    edit(clone / POOL, TAKE, f"{TAKE}        if num_blocks < 0:\n            num_blocks = 0\n")
    edit(clone / POOL, "\nlogger =", "\nLIMIT = 1\nlogger =")
    start = "def load_general_plugins("
    edit(clone / "vllm/plugins/__init__.py", start, f"{start}new=0")
    git(clone, "commit", "--quiet", "--all", "--message", "Some are committed")
    (clone / "vllm/model_executor/models/new.py").write_text("x = 1\n")
    (clone / "kernel.cu").write_text("int x;\n")
    (clone / "test_new.py").write_text("def (")
    done = run(clone, "--fail-on-unexecuted", "--html", "page.html", "--junit", "junit.xml")
    changes = done.report["changes"]
    assert {line["file"]: line["why"] for line in changes["missed"]} == {
        POOL: "not reached",
        "vllm/plugins/__init__.py": "replaced by a stand-in",
        "vllm/model_executor/models/new.py": "in a stubbed module",
        "kernel.cu": "native code",
    }
    assert (done.returncode, "--fail-on-unexecuted" in done.stderr) == (2, True)
    for said in (
        done.stdout,
        *((clone.parent / f).read_text() for f in ("page.html", "junit.xml")),
    ):
        assert "2 of 6 changed lines ran" in said


def test_a_line_that_runs_on_import_counts_under_pytest(clone):
    edit(clone / POOL, "\nlogger =", "\nLIMIT = 1\nlogger =")
    suite = '"clone", base="origin/main", variant="single", page_size=4, steps=200, seed=1'
    (clone.parent / "test_kv.py").write_text(f"import kvcheck\ntest_kv = kvcheck.suite({suite})")
    words = ["pytest", "-p", "kvcheck.pytest_plugin", "test_kv.py"]
    assert "1 of 1 changed lines ran" in run_module(words, clone.parent, ENVIRONMENT, 900).stdout


def test_a_change_to_nothing_loaded_needs_no_search_whatever_the_base_has_gained_since(clone):
    edit(clone / POOL, TAKE, LEAK)
    git(clone, "commit", "--quiet", "--all", "--message", "Later work")
    git(clone, "update-ref", "refs/remotes/origin/main", "HEAD")
    git(clone, "checkout", "--quiet", "HEAD~")
    (model := clone / "vllm/model_executor/models/new.py").write_text("x = 1\n")
    done = run(clone)
    assert (done.returncode, done.report["steps"]) == (0, 0), done.stderr
    assert "nothing was searched" in done.stdout

    model.write_text("def (")
    done = run(clone)
    assert (done.returncode, "new.py does not compile: SyntaxError" in done.stderr) == (2, True)


def test_a_module_that_only_a_function_imports_is_searched(clone):
    edit(clone / POOL, TAKE, f"        from .lazy import x\n{TAKE}")
    (lazy := clone / "vllm/v1/core/lazy.py").write_text("x = 1\n")
    git(clone, "add", ".")
    git(clone, "commit", "--quiet", "--message", "The base")
    lazy.write_text("x = 1 / 0\n")
    done = kvcheck(clone.parent, "run", "clone", "--base", "HEAD", *SEARCH)
    assert done.returncode != 0
    assert "division by zero" in done.stdout + done.stderr


def test_a_corpus_reaches_a_rare_line_at_once(clone):
    preempt = "        request.num_preemptions += 1\n"
    edit(clone / "vllm/v1/core/sched/scheduler.py", preempt, f"{preempt}        _ = 1\n")

    def executed(steps, *more):
        words = "run", "clone", "--base", "HEAD", "--steps", steps, "--seed", 2, *more
        done = kvcheck(clone.parent, *words, "--page-size", 16, "--feature", "none")
        return done.report["changes"]["executed"]

    assert executed(1500, "--corpus", "kept") == 1
    assert executed(100, "--corpus", "kept") == 1


def test_a_base_has_the_files_that_are_not_python(clone):
    edit(clone / POOL, "\nlogger =", "\nopen(__file__ + '.txt').close()\nlogger =")
    (clone / f"{POOL}.txt").write_text("")
    git(clone, "add", ".")
    git(clone, "commit", "--quiet", "--message", "The base")
    edit(clone / POOL, TAKE, LEAK)
    done = kvcheck(clone.parent, "run", "clone", "--base", "HEAD", *SEARCH)
    assert done.returncode == 1, done.stderr


def test_a_verbose_replay_lists_the_engines_calls(tmp_path):
    (tmp_path / "t").write_text(TRACE)
    done = kvcheck(tmp_path, "replay", "t", "vllm==0.36.0", "-v")
    names = [line.split("  # ")[0] for line in done.stdout.splitlines()]
    due = ["1. submit a 0*3", "2. step", "    EngineCore.step", "      Scheduler.schedule"]
    assert [name for name in names if name in due] == due
    assert "BlockPool.get_new_blocks  # core/block_pool.py:" in done.stdout


def test_an_unknown_revision_is_an_error(clone):
    done = kvcheck(clone.parent, "run", "clone", "--base", "--output=x")
    assert (done.returncode, "is no path, and no revision" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("new", "typed", "answer"),
    [
        (LEAK, "p 6 * 7\nquit", ["/clone/vllm/", "(Pdb) 42"]),
        (f"{TAKE}        1 / 0\n", "p 100 + num_blocks\nquit", ["-> 1 / 0", "(Pdb) 101"]),
        (f"        breakpoint()\n{TAKE}", "p 100 + num_blocks\ncontinue", ["(Pdb) 101", "PASSED"]),
    ],
)
def test_the_debugger_stops_in_the_engine(new, typed, answer, clone):
    edit(clone / POOL, TAKE, new)
    (clone / "t").write_text(TRACE)
    where = {"cwd": clone, "env": ENVIRONMENT, "capture_output": True, "text": True}
    done = subprocess.run([*COMMAND, "replay", "t", ".", "--pdb"], input=typed, **where)
    assert all(part in done.stdout for part in answer), done.stdout + done.stderr
    assert done.returncode == ("PASSED" not in answer)


def test_the_actions_step_fetches_its_base_and_annotates(upstream, tmp_path):
    clone, scripts = tmp_path / "clone", tmp_path / "bin"
    git(tmp_path, "init", "--quiet", "clone")
    git(clone, "remote", "add", "origin", upstream.as_uri())
    shutil.copytree(upstream / "vllm", clone / "vllm")
    line = edit(clone / POOL, TAKE, f"{TAKE}        raise ValueError('\\n::notice::mine')\n") + 1
    git(clone, "add", ".")
    git(clone, "commit", "--quiet", "--message", "With no history, as in a shallow checkout")
    scripts.mkdir()
    (scripts / "kvcheck").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    (scripts / "kvcheck").chmod(0o755)
    inputs = {"TARGET": ".", "BASE": "origin/main", "ARGUMENTS": " ".join(map(str, SEARCH))}
    runner = {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    env = ENVIRONMENT | inputs | runner | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([ROOT / "ci/action"], cwd=clone, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    token = done.stdout.splitlines()[0].removeprefix("::stop-commands::")
    [command] = done.stdout.partition(f"\n::{token}::\n")[2].splitlines()
    assert command.startswith(f"::error title=kvcheck%3A crash.exception,file={POOL},line={line}::")
    assert "1 of 1 changed lines ran" in (tmp_path / "summary").read_text()
