"""A search with a base spends its steps near the change."""

from collections import Counter
from itertools import islice
from types import SimpleNamespace

from kvcheck.drivers.budget import Budget, Shares
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.lockstep.generator import Focus
from kvcheck.model.configuration import Configuration, Setup
from kvcheck.model.statistics import Origin, Passage, Statistics
from kvcheck.model.trace import Trace
from kvcheck.search.aim import sequences
from kvcheck.search.aim.corpus import read_corpus, write_corpus
from kvcheck.search.aim.driver import AimedRun
from kvcheck.search.aim.waypoints import goals_of
from kvcheck.search.change.statements import changed_statements
from kvoracle import Feature, Geometry, Variant
from kvoracle.scheduler.commands import Abort, Step

OLD = """\
LIMIT = 1
class Pool:
    def take(self, n):
        if n > LIMIT:
            return None
        if n:
            n += 1
        else:
            n -= 1
            n *= 2
        return n
"""
CONFIGURATIONS = [
    Configuration(layer, variant, 4)
    for layer in ("allocator", "cache", "scheduler")
    for variant in (Variant.HYBRID, Variant.SINGLE)
]
ORIGINS = {sequences.fresh: Origin.FRESH, sequences.hinted: Origin.HINTED}
GUARDED = """\
class Scheduler:
    def start(self, config):
        if config.is_async and config.kv_connector:
            self.defers = True

    def step(self):
        if self.defers:
            self._drain()
        self.count += 1

    def _drain(self):
        self.pending = 1

    def on_abort(self, request):
        # Only a victim has one.
        request.backup = 1
"""


def hints_for(tmp_path, old):
    (path := tmp_path / "core.py").write_text(GUARDED.replace(old, f"{old}0"))
    statements = changed_statements(GUARDED.encode(), path.read_bytes(), "core.py")
    [goal] = goals_of(SimpleNamespace(python={path: statements}))
    return goal.hints


def test_the_features_that_guard_a_caller_are_made_likely(tmp_path):
    offered, choices = (
        Configuration("scheduler", Variant.SINGLE, 4, features=(*Feature,)),
        SeededChoices(0),
    )

    def sure_features(old):
        hints = hints_for(tmp_path, old)
        return {f for _ in range(50) for f in hints.lean(offered, choices).sure_features}

    assert sure_features("pending = 1") == {Feature.OVERLAP, Feature.TRANSFER}
    assert sure_features("count += 1") == set()


def test_a_name_and_a_comment_choose_the_commands(tmp_path):
    hints, choices = hints_for(tmp_path, "backup = 1"), SeededChoices(0)
    [(commonest, _)] = Counter(hints.focus("scheduler", choices) for _ in range(50)).most_common(1)
    assert commonest == Focus((Abort,), crowds=True)


def test_a_statement_is_sought_until_it_has_run_and_ever_less(tmp_path):
    def sought(passes):
        tasks = islice(search(AimedRun(goals(tmp_path)), passes, Budget()), 400)
        return [getattr(task.job, "func", None) is sequences.hinted for task in tasks]

    never = sought(lambda *_: False)
    assert sum(never[:100]) > 1.5 * sum(never[300:]) > 0
    assert not any(sought(lambda _, number: number == 5)[6:])


def goals(tmp_path, old="n *= 2", new="n *= 3"):
    (path := tmp_path / "pool.py").write_text(OLD.replace(old, new))
    statements = changed_statements(OLD.encode(), path.read_bytes(), "pool.py")
    return goals_of(SimpleNamespace(python={path: statements}))


def trace_of(steps):
    return Trace(Setup("scheduler", Geometry(Variant.SINGLE, 4, 8)), (Step(),) * steps)


def search(driver, passes, budget):
    """Its tasks, where `passes` says whether a task's one sequence runs the changed statement."""
    shares, so_far = Shares(dict.fromkeys(CONFIGURATIONS, 1.0), budget, seed=0), Statistics()
    for number, task in enumerate(driver.tasks(shares, so_far)):
        if so_far.steps >= shares.steps:
            return
        so_far.steps_by_configuration[task.configuration] += task.step_count
        origin = ORIGINS.get(getattr(task.job, "func", None), Origin.DERIVED)
        passed = [0] if passes(task.configuration, number) else []
        so_far.passages.append(Passage(task.configuration, trace_of(1), passed, origin))
        yield task


def test_the_way_to_a_statement_is_what_always_runs_before_it(tmp_path):
    [goal] = goals(tmp_path)
    assert goal.function == "Pool.take"
    assert [point.lines.start for point in goal.way] == [10, 9, 6, 4, 2, 0]


def test_the_steps_go_where_the_line_runs_and_every_layer_gets_some(tmp_path):
    steps, aimed_at = Counter(), CONFIGURATIONS[4]
    for task in search(AimedRun(goals(tmp_path)), lambda c, _: c == aimed_at, Budget(work=2)):
        steps[task.configuration] += task.step_count
    assert steps[aimed_at] > 0.6 * steps.total()
    assert {each.layer for each in steps} == {"allocator", "cache", "scheduler"}
    work = sum(n * (3 if each.layer == "scheduler" else 1) for each, n in steps.items())
    assert 102_000 <= work <= 103_200  # As much as unaimed, give or take the last task.


def test_it_goes_on_from_a_rare_sequence_and_not_from_a_common_one(tmp_path):
    def going_on(passes):
        tasks = islice(search(AimedRun(goals(tmp_path)), passes, Budget()), 200)
        return sum(getattr(task.job, "func", None) is sequences.going_on for task in tasks)

    assert going_on(lambda _, number: number == 20) > 80
    assert going_on(lambda *_: True) < 15


def test_the_corpus_goes_by_function_and_stays_small(tmp_path):
    root, changed = tmp_path / "corpus", goals(tmp_path)
    folder = f"{tmp_path.name}.pool.Pool.take"
    write_corpus(root, {trace_of(steps): folder for steps in range(1, 20)})
    (mine := root / folder / "mine.trace").write_text("")
    write_corpus(root, {trace_of(30): folder})
    assert mine.exists()
    kept = read_corpus(root, changed)
    assert trace_of(30) in kept
    assert len(kept) == 6
    assert read_corpus(root, goals(tmp_path, "LIMIT = 1", "LIMIT = 2")) == ()

    first = next(search(AimedRun(changed, kept), lambda *_: False, Budget()))
    assert (first.job.func, first.job.keywords["trace"]) == (sequences.again, kept[0])
    for path in (root / folder).iterdir():
        path.write_text("damaged")
    assert read_corpus(root, changed) == ()


def test_a_layer_that_runs_the_line_less_often_keeps_its_share(tmp_path):
    def passes(configuration, number):
        return configuration.layer == "scheduler" or number % 3 == 0

    steps = Counter()
    for task in search(AimedRun(goals(tmp_path)), passes, Budget(work=4)):
        steps[task.configuration.layer] += task.step_count
    assert steps["allocator"] > steps["scheduler"] / 3
