"""How much of SGLang 1.0.1's scheduling code lies in functions that a search enters.

    ci/env python stateful_tests/benchmarks/scheduler_reach.py [scheduling | mamba | sessions]...

The last two are searched with `--feature mamba,any` and `--feature streaming,any`. The
first of those has the Python tree core, whose component it is.
A statement counts for the innermost function that holds it. It also names the largest of the rest.
"""

import ast
import sys
from collections import Counter
from contextlib import suppress

from kvcheck.drivers.sequence import NoSetupAccepted, RandomSequence
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.model.configuration import Selection
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvcheck.targets.loading.source import locate
from kvcheck.targets.sglang import PROJECT
from kvoracle import Feature

RELEASE = "sglang==1.0.1"
COMPONENTS = "prefill_admission", "batch_result_processor", "request_retirer", "inflight_steps"
FILES = ["managers/schedule_batch.py", "mem_cache/prefill_budget.py"]
FILES += [f"managers/scheduler_components/{name}.py" for name in COMPONENTS]
STATES = ["mem_cache/allocator/mamba.py", "mem_cache/unified_cache/components/mamba.py"]
SESSIONS = ["session/session_controller.py", "session/streaming_session.py"]
loaded = LoadedTarget(load_target(RELEASE, "cpu"))


def entered_functions(step_count, *features):
    entered, choices = set(), SeededChoices(1)
    options = (("core", "python"), ("cache", "unified")) if Feature.MAMBA in features else ()
    selection = Selection("scheduler", options=options, features=features, draws_features=True)
    configurations, step_count = (
        loaded.configurations(selection),
        loaded.journal.step_count + step_count,
    )
    sys.settrace(lambda frame, event, argument: entered.add(frame.f_code))
    while loaded.journal.step_count < step_count:
        with suppress(NoSetupAccepted):
            list(RandomSequence(loaded, choices.one_of(configurations), choices).run(100))
    sys.settrace(None)
    return {(code.co_filename, code.co_firstlineno) for code in entered}


def statements(node, function=None):
    """The innermost function of each, but for docstrings."""
    for child in ast.iter_child_nodes(node):
        is_text = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
        if function and isinstance(child, ast.stmt) and not is_text:
            yield function
        yield from statements(child, child if isinstance(child, ast.FunctionDef) else function)


def report(files, entered):
    totals, missed = Counter(), Counter()
    for name in files:
        path, counts = locate(PROJECT, RELEASE).package / "srt" / name, Counter()
        for function in statements(ast.parse(path.read_text())):
            first = min(each.lineno for each in (function, *function.decorator_list))
            counts[is_entered := (str(path), first) in entered] += 1
            missed[f"{path.stem}.{function.name}"] += not is_entered
        totals += counts
        print(f"{counts[True] / counts.total():5.1%} of {counts.total():5,} {name}")
    print(f"{totals[True] / totals.total():5.1%} of {totals.total():5,} in all")
    print(", ".join(f"{name} {count}" for name, count in missed.most_common(20) if count))


SEARCHES = {
    "scheduling": (FILES, 24_000),
    "mamba": (STATES, 8000, Feature.MAMBA),
    "sessions": (SESSIONS, 4000, Feature.STREAMING),
}
for files, *search in map(SEARCHES.get, sys.argv[1:] or SEARCHES):
    report(files, entered_functions(*search))
