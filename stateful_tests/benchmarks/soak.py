"""The speed of `kvcheck soak` against an empty Hypothesis machine, or its peak memory.

ci/env python stateful_tests/benchmarks/soak.py
ci/env python stateful_tests/benchmarks/soak.py --memory 1000000 10000000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import step_rate


def soak(*arguments: object) -> tuple[dict[str, float], int]:
    """The report, and the peak resident memory of the larger of its two processes in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        command = [sys.executable, "-m", "kvcheck", "soak", "--layer", "allocator", "--seed", "1"]
        command += [*map(str, arguments), "--json", str(report)]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"this failed: {' '.join(command)}")
        return json.loads(report.read_text()), usage.ru_maxrss >> 10


def empty_rate(seconds: float) -> float:
    step_rate.steps.clear()
    began = time.monotonic()
    while time.monotonic() - began < seconds:
        step_rate.measure("empty", step_rate.Empty)
    return step_rate.steps["empty"] / (time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure kvcheck soak.")
    parser.add_argument("--memory", type=int, nargs="+", metavar="STEPS")
    if step_counts := parser.parse_args().memory:
        for step_count in step_counts:
            report, peak = soak("--variant", "hybrid", "--page-size", 1, "--steps", step_count)
            print(f"{report['steps']:,} steps in {report['seconds']:.0f} s: {peak} MiB", flush=True)
        return
    empty_rate(0.5)  # Hypothesis's start-up is not counted.
    for _ in range(3):
        before, (report, _), after = empty_rate(2), soak("--seconds", 10), empty_rate(2)
        rate, base = report["steps"] / report["seconds"], (before + after) / 2
        print(f"soak {rate:,.0f} steps/s, empty {base:,.0f}: {rate / base:.2f} times")


if __name__ == "__main__":
    main()
