"""Replays traces in one process, as loading a release takes far longer than a trace does.

python stateful_tests/replay_many.py TARGET TRACE...

Prints those that show the property they were saved for. A wait counts only in the last step.
"""

import sys
from pathlib import Path

from kvcheck.bench import Bench
from kvcheck.drivers.replay import replay
from kvcheck.targets import load_target
from kvcheck.trace import Trace, read_trace

bench = Bench(load_target(sys.argv[1], "cpu"))
for path in map(Path, sys.argv[2:]):
    file = read_trace(path)
    outcome = replay(bench, Trace(bench.adopt(file.trace.setup)[0], file.trace.steps))
    assert outcome.divergence is None, (path.stem, outcome.divergence)
    fatal = [failure.violation.name for failure in outcome.failures if failure.ends_sequence]
    assert fatal in ([], [file.shows]), (path.stem, fatal)
    last = [f.violation.name for f in outcome.failures if f.trace.steps == file.trace.steps]
    if file.shows in fatal + last:
        print(path.stem)
