"""What `kvcheck run . --base HEAD -n 2` says of pull requests to SGLang and vLLM, and how soon.

    ci/env python stateful_tests/benchmarks/pull_requests.py sglang|vllm [NAME | bugs | correct]...

Each is made in a git repository of the release's sources, and starts with no corpus. With
`--reach`, it instead counts the steps that an aimed and an unaimed search take to run the changed
lines. Exits 1 if any verdict is wrong.
"""

import argparse
import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import pull_requests_sglang
import pull_requests_vllm
from checkout import Checkout
from kvcheck.drivers.run import Run
from kvcheck.settings.declaration import Settings
from kvcheck.settings.planning import plan_of, with_change

ENGINES = {
    "sglang": ("sglang==1.0.1", pull_requests_sglang),
    "vllm": ("vllm==0.36.0", pull_requests_vllm),
}
QUICK, MOST_STEPS = 1000, 20_000  # For `--reach`.


def git(folder, *arguments):
    author = "-c", "user.name=kvcheck", "-c", "user.email=kvcheck@example.com"
    subprocess.run(["git", *author, *arguments], cwd=folder, check=True, capture_output=True)


def repository(folder, release):
    """As a CI job has it, with nothing built."""
    (links := folder / "links").mkdir()
    Checkout(links, release)
    shutil.copytree(links, folder / "engine", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for command in (["init"], ["add", "."], ["commit", "-m", release]):
        git(folder / "engine", *command)
    return folder / "engine"


def apply(package, changes):
    for change in changes:
        for old, new in change.edits:
            source = (path := package / change.file).read_text()
            assert source.count(old) == 1
            path.write_text(source.replace(old, new))


def verdict(engine, changes, seed):
    """The exit status, the seconds, and a line to print."""
    out, began = Path(tempfile.mkdtemp(dir=engine.parent)), time.monotonic()
    command = [sys.executable, "-m", "kvcheck", "run", ".", "--base", "HEAD", "-n", "2"]
    command += ["--seed", str(seed), "--out", str(out), "--json", str(out / "report.json")]
    done = subprocess.run(command, cwd=engine, capture_output=True, text=True, check=False)
    seconds = time.monotonic() - began
    if not (out / "report.json").exists():
        return done.returncode, seconds, done.stderr.strip()
    report = json.loads((out / "report.json").read_text())
    findings, lines = report["findings"], report["changes"]
    said = f"{report['steps']:,} steps, {lines['executed']} of {lines['lines']} lines ran"
    if findings:
        files = tuple(change.file for change in changes)
        is_named = any(line["file"].endswith(files) for line in findings[0]["source"][:1])
        said += f", {len(findings)} findings, source {'names' if is_named else 'LACKS'} the file: "
        said += "; ".join(f"{each['property']} {each['places']}" for each in findings)
    return done.returncode, seconds, f"{said} {report['error'] or ''}"


def steps_to_reach(engine, seed):
    """Unaimed and aimed, for all the lines that either runs. In a process of its own."""
    settings = Settings(target=str(engine), base="HEAD", steps=MOST_STEPS, seed=seed)
    aimed = replace(with_change(plan_of(settings, Run()), settings), base=None)
    first_ran = []
    for plan in (replace(aimed, driver=Run()), aimed):
        first_ran.append(at := {})

        def has_all(report, at=at, ends=[0]):  # noqa: B006
            """Lines are known only after a task, so they count from its middle."""
            ends += [report.statistics.steps] * (report.statistics.steps != ends[-1])
            for line in report.statistics.executed_lines:
                at.setdefault(line, sum(ends[-2:]) // 2)
            return not report.changes.missed

        has_all(report := plan.carry_out(should_stop=has_all))
        if report.is_untouched or (
            not report.changes.missed and report.statistics.steps <= QUICK and plan is not aimed
        ):
            return report.statistics.steps, None
    lines = {*first_ran[0], *first_ran[1]}
    return tuple(max((at.get(line, MOST_STEPS) for line in lines), default=0) for at in first_ran)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("names", nargs="*", default=["bugs", "correct"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--reach", action="store_true")
    arguments, wrong, figures = parser.parse_args(), 0, []
    release, requests = ENGINES[arguments.engine]
    groups = {"bugs": requests.BUGS, "correct": requests.CORRECT}
    with tempfile.TemporaryDirectory() as folder:
        engine = repository(Path(folder), release)
        for name in (each for given in arguments.names for each in groups.get(given, [given])):
            apply(engine / arguments.engine, changes := (requests.BUGS | requests.CORRECT)[name])
            if arguments.reach:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    unaimed, aimed = pool.submit(steps_to_reach, engine, arguments.seed).result()
                figures += [aimed / unaimed] if unaimed > QUICK else []
                print(f"{name}: {unaimed} steps unaimed, {aimed} aimed", flush=True)
            else:
                status, seconds, said = verdict(engine, changes, arguments.seed)
                is_right = status == (name in requests.BUGS)
                wrong += not is_right
                figures.append(seconds)
                word = "right" if is_right else "WRONG"
                print(f"{word} {name}: exit {status} in {seconds:.0f} s, {said}", flush=True)
            git(engine, "checkout", ".")
    if figures:
        what = "share of the steps" if arguments.reach else "seconds"
        print(f"Median {what}: {median(figures):.2f}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
