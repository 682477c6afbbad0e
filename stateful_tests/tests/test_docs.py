"""The manual says what the code does."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from command_line import COMMAND, ENVIRONMENT, ROOT, kvcheck
from kvcheck.layers.trace_format import parse_trace
from kvcheck.search.baseline.file import read_baseline
from kvcheck.settings.project import find_defaults
from kvoracle.properties import PROPERTIES

PAGES = {path.name: path.read_text() for path in sorted((ROOT / "docs").glob("*.md"))}


README = (ROOT / "README.md").read_text()
RUN_OTHERWISE = ("own-engine.md", "pull-requests.md")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [name for name in PAGES if blocks(PAGES[name], "python") and name not in RUN_OTHERWISE]
)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(blocks(PAGES[page], "python")))
    done = subprocess.run([sys.executable, script], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_example_engines_pass_the_example_tests(tmp_path):
    (tmp_path / "my_engine.py").write_text("\n".join(blocks(PAGES["own-engine.md"], "python")))
    suite, fixture = blocks(PAGES["pull-requests.md"], "python")
    assert blocks(README, "python") == [suite]
    of_the_factory = 'test_factory = kvcheck.suite("my_engine:build", page_size=2)'
    (tmp_path / "test_kv.py").write_text("\n".join([suite, fixture, of_the_factory]))
    command = [sys.executable, "-m", "pytest", "-p", "kvcheck.pytest_plugin", "--kvcheck-steps=250"]
    done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert "7 passed" in done.stdout, done.stdout + done.stderr


def test_the_example_scheduler_passes(tmp_path):
    (tmp_path / "mine.py").write_text(blocks(PAGES["own-scheduler.md"], "python")[0])
    done = kvcheck(tmp_path, "run", "mine:Mine", "--steps", 600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_example_settings_and_baseline_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings, baseline = blocks(PAGES["pull-requests.md"], "toml")
    Path("pyproject.toml").write_text(settings)
    Path("baseline").write_text(baseline)
    assert find_defaults().values["page_size"] == [1, 16]
    assert [entry.operation for entry in read_baseline(Path("baseline")).entries] == ["free_swa"]


COMMANDS = {
    line.partition("#")[0].strip()
    for text in (README, *PAGES.values())
    for block in blocks(text, "sh")
    for line in block.splitlines()
    if line.startswith("kvcheck ")
}


STATUSES = {
    "kvcheck run": 0,
    "kvcheck run sglang==0.5.13": 1,
    "kvcheck run sglang==0.5.13 --seconds 600 -n auto --update-baseline": 0,
    "kvcheck run sglang==0.5.13 -n auto": 0,  # After that update.
    "kvcheck run sglang==0.5.20 --base sglang==0.5.19": 1,
    "kvcheck run sglang==1.0.1 -o allocator=kvpool --layer cache": 0,
    "kvcheck run sglang==1.0.1 --layer scheduler": 1,
    "kvcheck run vllm==0.36.0": 1,
    "kvcheck run sglang==0.5.20 --html report.html": 1,
    "kvcheck replay stateful_tests/traces/checkpoint-owns-twice.trace sglang==0.5.20 "
    "--html report.html": 1,
    "kvcheck export stateful_tests/traces/page-mates-stay-mapped.trace sglang --out bug.py": 0,
    "kvcheck soak --variant hybrid --page-size 64 --pages 16384 --seconds 600": 0,
}


def test_each_example_command_has_its_exit_status():
    assert STATUSES.keys() == COMMANDS


@pytest.mark.slow
@pytest.mark.sglang
@pytest.mark.parametrize("line", sorted(STATUSES))
def test_the_example_commands_run(line, tmp_path):
    """With a small budget."""
    (tmp_path / "stateful_tests").symlink_to(ROOT / "stateful_tests")
    words = shlex.split(re.sub(r"--(seconds|steps) \S+", "", line))[1:]
    words += {"run": ["--steps=400"], "soak": ["--steps=400", "--depth=40"]}.get(words[0], [])
    if "vllm" in line:  # Its faults are rare.
        words.pop()
    words += ["--seed=1"] if words[0] in ("run", "soak") else []
    where = {"cwd": tmp_path, "env": ENVIRONMENT, "capture_output": True, "text": True}
    if line.endswith("-n auto"):  # For longer, so that the baseline has all that the run will meet.
        subprocess.run([*COMMAND, *words, "--steps=4000", "--update-baseline"], check=True, **where)
    done = subprocess.run([*COMMAND, *words], **where)
    assert done.returncode == STATUSES[line], done.stdout + done.stderr
    assert all((tmp_path / w).exists() for w in words if w.endswith((".html", ".xml", ".py")))


@pytest.mark.sglang
def test_the_readmes_finding_is_as_printed(tmp_path):
    shown = re.search(r"^CORRUPTION.*?(?=\n  kvcheck replay)", README, re.DOTALL | re.MULTILINE)[0]
    header = "kvcheck-trace 1\nvariant hybrid\npage-size 2\npages 1\nswa-pages 1\n"
    header += "option kernels=stand-in\n"
    (tmp_path / "t").write_text(header + "\n".join(re.findall(r"^  \d\. .*", shown, re.MULTILINE)))
    done = kvcheck(tmp_path, "replay", "t", "sglang==0.5.13")
    assert re.sub(r" \(also at .*\)", "", shown) in done.stdout


def test_every_link_leads_somewhere():
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        for name, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            linked = path.parent / name if name else path
            assert linked.exists(), (path.name, name)
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if heading else []
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert heading in ("", *anchors), (path.name, name, heading)


def test_the_list_of_properties_is_the_oracles():
    rows = re.findall(r"^\| `([a-z._]+)` \| ([a-z]+) \| (.*) \|$", PAGES["properties.md"], re.M)
    assert rows == [(v.name, v.category, v.sentence) for v in PROPERTIES.values()]


def test_the_example_traces_parse():
    examples = re.findall(r"```\n(kvcheck-trace.*?)```", PAGES["command-line.md"], re.DOTALL)
    assert examples
    assert all(parse_trace(text).trace.steps for text in examples)
