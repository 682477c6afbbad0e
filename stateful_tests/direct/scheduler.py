"""Runs SGLang's scheduler with no oracle, around a model that always says the same token.

python stateful_tests/direct/scheduler.py sglang==1.0.1 TRACE...

It sends each trace's commands, and prints what each client has after 200 more iterations.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

from kvcheck import SyncWatch
from kvcheck.layers.trace_format import read_trace
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvoracle.scheduler import commands as c
from kvoracle.tokens import spell


def serve(engine, steps):
    outputs, reached = [], {}

    def forward(rows):
        reached.update({row.request: row.stop for row in rows})
        return [[5]] * len(rows)

    outside = SimpleNamespace(forward=forward, receive=outputs.append, reread=lambda *_: None)
    lengths = {
        step.request: len(spell(step.prompt)) for step in steps if isinstance(step, c.Submit)
    }
    try:
        for step in (*steps, *[c.Step()] * 200):
            if isinstance(step, c.Submit):
                prompt = spell(step.prompt)
                engine.submit(
                    SimpleNamespace(name=step.request, prompt=prompt, stop_token=None, options=step)
                )
            elif isinstance(step, c.Step):
                engine.step(outside)
            else:
                getattr(engine, step.verb)(*vars(step).values())
    except ValueError as error:
        return f"SGLang raises: {str(error)[:25]}"
    for output in outputs:
        name = output.request
        if output.ending == "finished" and reached[name] < lengths[name]:
            return f"{name} is answered after {reached[name]} of its {lengths[name]} tokens"
    return "; ".join(f"{name} {story(outputs, name)}" for name in lengths)


def story(outputs, name):
    own = [output for output in outputs if output.request == name]
    endings = [output.ending for output in own if output.ending]
    if not endings:
        return "never ends"
    return " and ".join(endings) + ("" if own[-1].ending else ", then gets a token")


loaded = LoadedTarget(load_target(sys.argv[1], "cpu"))
for path in map(Path, sys.argv[2:]):
    trace = read_trace(path).trace
    setup = loaded.adopt(trace.setup)[0]
    with SyncWatch(emulate=True):  # Only so that "cuda" exists.
        print(f"{path.stem}: {serve(loaded.target.build(setup), trace.steps)}")
