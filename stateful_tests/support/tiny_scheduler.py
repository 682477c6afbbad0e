"""A correct scheduler that is built unlike SGLang's, with a choice of policies.

Each group has its own block tables. Pages are counted by reference, and a cached page with no user
waits on the free list.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from kvcheck.errors import StartUpRefused
from kvcheck.layers.scheduler.engine import SchedulerEngine
from kvcheck.model.configuration import DrawnSetting
from kvcheck.targets.target import Target
from kvoracle import Feature, Variant
from kvoracle.scheduler.commands import PauseMode
from kvoracle.scheduler.groups import ChunkedLocal, FullAttention, Pool, SlidingWindow
from kvoracle.scheduler.observed import Ending, Output, Row, Snapshot, Terms

SETTINGS = (
    DrawnSetting("order", ("longest", "newest")),
    DrawnSetting("victim", ("oldest",)),
    DrawnSetting("chunk", ("2", "8", "0")),
    DrawnSetting("cache", ("off",), 3),
    DrawnSetting("local", ("chunked",), 3),
    DrawnSetting("pools", ("shared", "apart"), 2),
    DrawnSetting("delay", ("5",), 4),
)


@dataclass(eq=False)
class Job:
    name: str
    tokens: bytearray
    new: int
    stop: int | None
    answered: int = 0
    computed: int = 0
    in_flight_from: int | None = None
    tables: list = field(default_factory=list)  # Of pages, for each group. 0 for one given up.


class TinyScheduler(SchedulerEngine):
    terms = Terms(extras=True, empty_answers=True)

    def __init__(self, geometry, settings):
        if settings.get("chunk") == "0":
            raise StartUpRefused("a chunk has at least one token")
        self.settings, self.size, self.overlap = settings, geometry.page_size, geometry.overlap
        full, local = (
            Pool("full", geometry.pages, self.size),
            Pool("SWA", geometry.swa_pages, self.size),
        )
        if settings.get("pools") == "shared":
            full = local = Pool("full", geometry.pages + geometry.swa_pages, self.size)
        self.groups = [FullAttention(full)]
        if geometry.hybrid:
            kind = ChunkedLocal if settings.get("local") else SlidingWindow
            self.groups.append(kind(local, geometry.window))
        self.free = {group.pool: list(range(1, group.pool.pages + 1)) for group in self.groups}
        self.users, self.pages_by_key = Counter(), {}
        self.inbox, self.waiting, self.running, self.results = deque(), [], [], deque()
        self.is_paused, self.idle = False, 0

    def submit(self, request):
        job = Job(request.name, bytearray(request.prompt), request.options.new, request.stop_token)
        self.inbox.append(lambda: self.accept(job))

    def abort(self, name):
        def end_them():
            for job in [*self.waiting, *self.running]:
                if name in (None, job.name):
                    self.end(job, (), Ending.ABORTED)

        self.inbox.append(end_them)

    def flush(self):
        def forget():
            if not self.running:
                self.pages_by_key.clear()
                self.outside.flushed()

        self.inbox.append(forget)

    def pause(self, mode):
        def stop():
            self.is_paused = True
            for job in list(self.running) if mode is PauseMode.RETRACT else ():
                self.retract(job)

        self.inbox.append(stop)

    def resume(self):
        self.inbox.append(lambda: setattr(self, "is_paused", False))

    def snapshot(self):
        running = {job.name: self.slots_of(job) for job in self.running}
        return Snapshot(self.free, running, len(self.results))

    def step(self, outside):
        self.outside = outside
        while self.inbox:
            self.inbox.popleft()()
        if self.is_paused:
            return
        self.admit()
        if rows := self.plan():
            self.results.append(list(zip(rows, outside.forward(list(rows.values())), strict=True)))
        while len(self.results) > (self.overlap and bool(rows)):
            for job, [token] in self.results.popleft():
                self.take_result(job, token)

    def accept(self, job):
        self.waiting.append(job)
        pages = -(-(len(job.tokens) + job.new) // self.size)
        if any(pages * sum(g.pool == pool for g in self.groups) > pool.pages for pool in self.free):
            self.end(job, (), Ending.NO_ROOM)
        elif not job.new:
            self.end(job, (), Ending.LENGTH)

    def admit(self):
        self.idle = 0 if self.running or not self.waiting else self.idle + 1
        if not self.waiting or 0 < self.idle <= int(self.settings.get("delay", 0)):
            return
        order = {
            "longest": lambda job: -len(job.tokens),
            "newest": lambda job: -self.waiting.index(job),
        }
        job = min(self.waiting, key=order.get(self.settings.get("order"), lambda job: 0))
        pages = -(-len(job.tokens) // self.size) * len(self.groups)
        if self.running and any(len(free) < pages for free in self.free.values()):
            return
        self.waiting.remove(job)
        self.running.append(job)
        job.tables, job.computed = [[] for _ in self.groups], 0
        while job.computed + self.size < len(job.tokens):
            prefix = bytes(job.tokens[: job.computed + self.size])
            found = [self.pages_by_key.get((group, prefix)) for group in self.groups]
            if None in found:
                break
            for group, table, page in zip(self.groups, job.tables, found, strict=True):
                table.append(self.hold(group.pool, page))
            job.computed += self.size

    def plan(self):
        rows = {}
        for job in list(self.running):
            stop = min(len(job.tokens), job.computed + int(self.settings.get("chunk", 1 << 20)))
            if job in self.running and job.in_flight_from is None and self.grow(job, stop, rows):
                tables, start = self.slots_of(job), job.computed
                writes = tuple(table[start:stop] for table in tables)
                rows[job] = Row(job.name, start, stop, job.tokens[start:stop], writes, tables)
                job.computed, job.in_flight_from = stop, start
        return rows

    def grow(self, job, stop, planned):
        for group, table in zip(self.groups, job.tables, strict=True):
            while len(table) * self.size < stop:
                while not self.free[group.pool]:
                    others = [j for j in self.running if j is not job and j not in planned]
                    younger = [j for j in others if self.running.index(j) > self.running.index(job)]
                    if not younger:
                        return False
                    self.retract(younger[0 if self.settings.get("victim") else -1])
                page = self.free[group.pool][0]
                self.pages_by_key = {
                    key: kept
                    for key, kept in self.pages_by_key.items()
                    if (key[0].pool, kept) != (group.pool, page)
                }
                table.append(self.hold(group.pool, page))
        return True

    def take_result(self, job, token):
        if job not in self.running or job.in_flight_from is None:
            return
        job.in_flight_from = None
        for group, table in zip(self.groups, job.tables, strict=True):
            for index, page in enumerate(table[: job.computed // self.size]):
                if page and not self.settings.get("cache"):
                    self.pages_by_key[group, bytes(job.tokens[: (index + 1) * self.size])] = page
                if page and index < self.first_kept(group, job) // self.size:
                    table[index] = self.let_go(group.pool, page)
        if job.computed == len(job.tokens):
            job.tokens.append(token)
            job.answered += 1
            if token == job.stop or job.answered == job.new:
                self.end(job, [token], Ending.STOP if token == job.stop else Ending.LENGTH)
            else:
                self.outside.receive(Output(job.name, [token], None, [token]))

    def first_kept(self, group, job):
        return group.first_read(job.computed)

    def retract(self, job):
        self.release(job)
        self.waiting.insert(0, job)

    def end(self, job, tokens, ending):
        self.release(job) if job in self.running else self.waiting.remove(job)
        self.outside.receive(Output(job.name, tokens, ending, tokens))

    def release(self, job):
        self.running.remove(job)
        self.results = deque([pair for pair in each if pair[0] is not job] for each in self.results)
        job.in_flight_from = None
        for group, table in zip(self.groups, job.tables, strict=True):
            for page in filter(None, table):
                self.let_go(group.pool, page)

    def hold(self, pool, page):
        if not self.users[pool, page]:
            self.free[pool].remove(page)
        self.users[pool, page] += 1
        return page

    def let_go(self, pool, page):
        self.users[pool, page] -= 1
        if not self.users[pool, page]:
            self.free[pool].append(page)
        return 0

    def slots_of(self, job):
        offsets = np.arange(self.size)
        return tuple(
            (np.array(t, np.int64)[:, None] * self.size + offsets).ravel() for t in job.tables
        )


class TinyTarget(Target):
    layers = ("scheduler",)
    page_sizes = (1, 3, 16)
    option_values = {setting.name: setting.values for setting in SETTINGS}  # noqa: RUF012

    def __init__(self, scheduler=TinyScheduler):
        super().__init__("tiny", "cpu")
        self.scheduler = scheduler

    def why_unsupported(self, layer, variant, page_size):
        return "it has a full group" if variant is Variant.PURE_SWA else None

    def features(self, configuration):
        return (Feature.OVERLAP,)

    def drawn_settings(self, configuration):
        return SETTINGS

    def build(self, setup):
        return self.scheduler(setup.geometry, setup.all_options)
