"""Runs SGLang's scheduler with sessions, states, drafts, a host tier or a sender, and no oracle.

python stateful_tests/direct/scheduler_features.py sglang==1.0.1 TRACE...

It sends each trace's commands, runs 200 more iterations, and prints the first thing that is wrong.
"""

import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from kvcheck import SyncWatch
from kvcheck.layers.trace_format import read_trace
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvoracle.scheduler import commands as c
from kvoracle.tokens import spell

ATTENTION = "full", "SWA"


class Model:
    """The answer's token at position p is 100 + p. A slot holds the tokens that led to it."""

    def __init__(self, window):
        self.window = window
        self.texts, self.steps, self.histories, self.answered = {}, {}, {}, {}
        self.slots, self.saved, self.loads = defaultdict(dict), [None], {}
        self.open, self.refused, self.complaints = set(), set(), []

    def ask(self, step):
        before = self.histories.get(getattr(step, "session", None), [])
        if isinstance(step, c.Follow):
            earlier = self.steps[step.earlier]
            before = self.texts[step.earlier][: earlier.length + (earlier.stop or earlier.new)]
        name, prompt = step.request, before + list(spell(step.prompt))
        self.texts[name] = prompt + [token_at(at) for at in range(len(prompt), len(prompt) + 99)]
        self.steps[name] = SimpleNamespace(**vars(step), length=len(prompt))
        self.answered[name] = len(prompt)
        self.open.add(name)
        stop_token = token_at(len(prompt) + step.stop - 1) if step.stop else None
        return SimpleNamespace(name=name, prompt=prompt, stop_token=stop_token, options=step)

    def receive(self, output):
        name, session = output.request, getattr(self.steps[output.request], "session", None)
        self.complaints += [] if name in self.open else [f"{name} gets output after its end"]
        self.answered[name] += len(output.tokens)
        self.open -= {name} if output.ending else set()
        self.refused |= {name} if output.ending == "refused" else set()
        if output.ending in ("finished", "stopped") and session:
            self.histories[session] = self.texts[name][: self.answered[name]]

    def accepted(self, rows):
        return [row.drafts * (self.steps[row.request].drafts is not c.Drafts.WRONG) for row in rows]

    def draft(self, passes):
        return [[0] * each.drafts for each in passes]

    def flushed(self):
        self.slots.clear()

    def reread(self, row, tables):
        pass

    def clear(self, pool, slots):
        self.slots[pool.label] |= {slot: [] for slot in slots}

    def copy(self, pool, sources, targets):
        self.restore(pool, targets, self.save(pool, sources))

    def save(self, pool, slots):
        self.saved += map(self.slots[pool.label].get, slots)
        return np.arange(len(self.saved) - len(slots), len(self.saved))

    def restore(self, pool, slots, contents):
        self.slots[pool.label] |= {s: self.saved[n] for s, n in zip(slots, contents, strict=True)}

    def load(self, load, steps_in_flight):
        self.loads[load.request] = load

    def landed(self, name, stop):
        load, text = self.loads.pop(name), self.texts[name]
        for label, table in zip(ATTENTION, load.tables, strict=False):
            self.slots[label] |= {table[at]: text[: at + 1] for at in range(load.start, stop)}
        self.slots["state"] |= {slot: text[:stop] for slots in load.states for slot in slots}
        return token_at(load.stop)

    def forward(self, rows):
        for row in rows:
            for label, slots in zip(ATTENTION, row.writes, strict=False):
                for at, slot in enumerate(slots, row.start):
                    self.slots[label][slot] = self.texts[row.request][: at + 1]
        for row in rows:
            self.complaints += [] if row.is_ending else self.wrong_in(row)
            for length, slot in (write for use in row.states for write in use.writes):
                self.slots["state"][slot] = self.texts[row.request][:length]
        sure = [row.stop - row.drafts for row in rows]
        counts = zip(sure, self.accepted(rows), strict=True)
        return [list(map(token_at, range(stop, stop + 1 + count))) for stop, count in counts]

    def wrong_in(self, row):
        name, text, sure = row.request, self.texts[row.request], row.stop - row.drafts
        if list(row.tokens)[: sure - row.start] != text[row.start : sure]:
            yield f"{name} is given tokens that its client never sent"
        for label, table in zip(ATTENTION, row.tables, strict=False):
            for at in range(max(0, row.start - self.window) if label == "SWA" else 0, sure):
                if (held := self.slots[label].get(table[at])) != text[: at + 1]:
                    yield f"{name} reads {'other KV' if held else 'an unwritten slot'} at {at}"
        for held in (self.slots["state"].get(slot) for use in row.states for slot in use.reads):
            if held != text[: row.start]:
                yield f"{name} starts at {row.start} from the state after {len(held or ())}"


def token_at(position):
    return 100 + position % 156


def serve(engine, trace):
    model = Model(trace.setup.geometry.window)
    for step in (*trace.steps, *[c.Step()] * 200):
        if isinstance(step, c.Asking):
            engine.submit(model.ask(step))
        elif isinstance(step, c.AbortAll):
            engine.abort(None)
        elif not isinstance(step, c.Step):
            getattr(engine, step.verb)(*vars(step).values())
        else:
            try:
                engine.step(model)
            except Exception as error:
                what = "for a _VirtualNode" if "_VirtualNode" in str(error) else repr(error)[:40]
                model.complaints.append(f"SGLang raises {what}")
        if model.complaints:
            return model.complaints[0]
    if waiting := model.open - model.loads.keys():
        return f"{min(waiting)} never ends"
    return f"{min(model.refused)} is refused" if model.refused else "all is served"


loaded = LoadedTarget(load_target(sys.argv[1], "cpu"))
for path in map(Path, sys.argv[2:]):
    trace = read_trace(path).trace
    setup = loaded.adopt(trace.setup)[0]
    with SyncWatch(emulate=True):  # Only so that "cuda" exists.
        print(f"{path.stem}: {serve(loaded.target.build(setup), trace)}")
