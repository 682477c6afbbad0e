"""The manual's adapter of the scheduler layer, with faults of its own and of its engine."""

import re

import pytest

from command_line import ROOT
from kvcheck.errors import CheckError
from kvcheck.layers.trace_format import parse_trace
from kvcheck.model.configuration import Selection
from kvcheck.targets.adapted import Adapted
from kvcheck.targets.loaded import LoadedTarget

PAGE = (ROOT / "docs/own-scheduler.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
HEADER = "kvcheck-trace 1\nlayer scheduler\nvariant single\npage-size 1\npages 8\n"
FILLS_THE_POOL = "submit a 0*7\nsubmit b 1*2 new=3\n1-8. step"


def load(old="", new=""):
    assert old in EXAMPLE
    exec(EXAMPLE.replace(old, new), names := {"__name__": "mine"})
    return LoadedTarget(Adapted("mine", "cpu", names["Mine"]()))


def replay(loaded, steps=FILLS_THE_POOL):
    return loaded.replay(parse_trace(HEADER + steps).trace)


def test_its_page_0_is_no_padding_unless_it_says_so():
    steps = "submit a 0*7\nsubmit b 1*7\n1-8. step"
    assert replay(load(), steps) == ([], None, 0)
    [failure] = replay(load("page_sizes =", "first_page = 1\n    page_sizes ="), steps).failures
    assert failure.violation.name == "page.invalid"


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("self.free + self.table", "self.free + self.table[1:]", "page.leaked"),
        ("tokens[start:], [self", "tokens[:1] * (stop - start), [self", "input.wrong"),
        ("[self.table])\n", "[[-1, *self.table[1:]]])\n", "data.wrong"),
        ("tokens.append(token)", "tokens.append(token / 0)", "crash.exception"),
    ],
)
def test_a_fault_of_the_engine_is_a_finding(old, new, name):
    assert [failure.violation.name for failure in replay(load(old, new)).failures] == [name]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("[self.table])\n", "[])\n", r"step\(\) gave 0 entries for 1 Attention groups"),
        ("forward([row])", "forward([tuple(row)])", "for a row, not a Row"),
        ("{self.groups[0].pool: self.free}", "{}", r"snapshot\(\) gave no free list"),
        ("self.queue.append(", "self.queu.append(", r"submit\(\) raised AttributeError"),
        ("def end(", "def pause(self, mode): ...\n    def end(", "lacks resume"),
        ("page_sizes =", "scheduler_features = ['transfer']\n    page_sizes =", "method land"),
        ("page_sizes =", "scheduler_features = ['bigram']\n    page_sizes =", "list from overlap"),
    ],
)
def test_a_fault_of_the_adapter_is_an_error_that_names_it(old, new, complaint):
    with pytest.raises(CheckError, match=f"a fault of the adapter: .*{complaint}"):
        replay(load(old, new))


def test_a_command_that_it_lacks_is_not_given():
    assert replay(load(), "flush").divergence.reason == "the target has no flush"


def test_its_settings_are_drawn_unless_one_is_chosen():
    loaded = load("page_sizes =", "scheduler_settings = {'chunk': ['2', '4']}\n    page_sizes =")
    [drawing], [fixed] = (
        loaded.configurations(Selection(options=options)) for options in ((), (("chunk", "4"),))
    )
    assert [(each.name, each.values) for each in drawing.settings] == [("chunk", ("2", "4"))]
    assert (fixed.settings, fixed.options) == ((), (("chunk", "4"),))
