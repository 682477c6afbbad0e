"""Runs SGLang's scheduler with sessions, states or drafts, and with no oracle.

python stateful_tests/direct/scheduler_features.py sglang==1.0.1 TRACE...

It sends each trace's commands, runs 200 more iterations, and prints the first thing that is wrong.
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


class Model:
    """The answer's token at position p is 100 + p. A slot holds the tokens that led to it."""

    def __init__(self):
        self.texts, self.steps, self.histories, self.answered = {}, {}, {}, {}
        self.kv, self.states, self.open, self.complaints = {}, {}, set(), []

    def ask(self, step):
        prompt = self.histories.get(getattr(step, "session", None), []) + list(spell(step.prompt))
        name = step.request
        self.texts[name] = prompt + list(range(100 + len(prompt), 256))
        self.steps[name], self.answered[name] = step, len(prompt)
        self.open.add(name)
        stop_token = 99 + len(prompt) + step.stop if step.stop else None
        return SimpleNamespace(name=name, prompt=prompt, stop_token=stop_token, options=step)

    def receive(self, output):
        name = output.request
        self.answered[name] += len(output.tokens)
        self.open -= {name} if output.ending else set()
        if output.ending in ("finished", "stopped") and isinstance(self.steps[name], c.Turn):
            self.histories[self.steps[name].session] = self.texts[name][: self.answered[name]]

    def accepted(self, rows):
        return [row.drafts * (self.steps[row.request].drafts is not c.Drafts.WRONG) for row in rows]

    def draft(self, passes):
        return [[0] * each.drafts for each in passes]

    def clear(self, pool, slots):
        self.states |= {slot: [] for slot in slots}

    def copy(self, pool, sources, targets):
        self.states |= dict(zip(targets, map(self.states.get, sources), strict=True))

    def forward(self, rows):
        for row in rows:
            for at, slot in enumerate(row.writes[0], row.start):
                self.kv[slot] = self.texts[row.request][: at + 1]
        for row in rows:
            self.complaints += [] if row.is_ending else self.wrong_in(row)
            for length, slot in (write for use in row.states for write in use.writes):
                self.states[slot] = self.texts[row.request][:length]
        sure = [row.stop - row.drafts for row in rows]
        counts = zip(sure, self.accepted(rows), strict=True)
        return [list(range(100 + stop, 101 + stop + count)) for stop, count in counts]

    def wrong_in(self, row):
        name, text, sure = row.request, self.texts[row.request], row.stop - row.drafts
        if list(row.tokens)[: sure - row.start] != text[row.start : sure]:
            yield f"{name} is given tokens that its client never sent"
        for at, slot in enumerate(row.tables[0][:sure]):
            if (held := self.kv.get(slot)) != text[: at + 1]:
                yield f"{name} reads {'other KV' if held else 'an unwritten slot'} at {at}"
        for held in (self.states.get(slot) for use in row.states for slot in use.reads):
            if held != text[: row.start]:
                yield f"{name} starts at {row.start} from the state after {len(held or ())}"


def serve(engine, steps):
    model = Model()
    for step in (*steps, *[c.Step()] * 200):
        if isinstance(step, c.Asking):
            engine.submit(model.ask(step))
        elif not isinstance(step, c.Step):
            getattr(engine, step.verb)(*vars(step).values())
        else:
            try:
                engine.step(model)
            except (KeyError, TypeError) as error:
                about = " for a _VirtualNode" * ("_VirtualNode" in str(error))
                model.complaints.append(f"SGLang raises{about}")
        if model.complaints:
            return model.complaints[0]
    return f"{min(model.open)} never ends" if model.open else "all is served"


loaded = LoadedTarget(load_target(sys.argv[1], "cpu"))
for path in map(Path, sys.argv[2:]):
    trace = read_trace(path).trace
    setup = loaded.adopt(trace.setup)[0]
    with SyncWatch(emulate=True):  # Only so that "cuda" exists.
        print(f"{path.stem}: {serve(loaded.target.build(setup), trace.steps)}")
