"""Each of the scheduler layer's demands fires, and what is the engine's choice does not."""

import numpy as np
import pytest

from kvoracle import Geometry, Illegal, Variant, Violation
from kvoracle.scheduler import commands as c
from kvoracle.scheduler.groups import ChunkedLocal, FullAttention, Pool, SlidingWindow
from kvoracle.scheduler.observed import Cached, Ending, Output, Row, Snapshot, Terms
from kvoracle.scheduler.oracle import SchedulerOracle
from kvoracle.scheduler.progress import COPYING_PATIENCE, LATE_ROWS, PATIENCE
from kvoracle.tokens import Tokens

POOL = Pool("full", 32, 1)
EVERY_PAGE = list(range(1, 33))


class Script:
    """An engine with one group, whose every move the test makes. `a` has the slots from 1 on."""

    def __init__(self, group=None, **options):
        self.oracle = SchedulerOracle(
            Geometry(Variant.SINGLE, 1, 32), [group or FullAttention(POOL)], Terms()
        )
        self.found = []
        self.submit("a", **{"new": 12} | options)

    def submit(self, name, length=3, token=0, **options):
        self.oracle.send(c.Submit(name, (Tokens(token, length),), **options))

    def row(self, start, stop, name="a", table=None, **changes):
        table = np.array(table or EVERY_PAGE[:stop])
        tokens = self.oracle.requests[name].text.tokens(start, stop)
        return Row(name, start, stop, tokens, (table[start:stop],), (table,))._replace(**changes)

    def answer(self, start, stop, ending=None):
        return Output("a", self.oracle.requests["a"].text.tokens(3 + start, 3 + stop), ending)

    def step(self, *events, free=(), running=None, in_flight=0, cached=Cached()):  # noqa: B008
        oracle, rows = self.oracle, [event for event in events if isinstance(event, Row)]
        if running is None:
            running = {row.request: row.tables for row in rows}
        oracle.begin()
        try:
            self.found += oracle.forward(rows, []) if rows else ()
            for output in (event for event in events if isinstance(event, Output)):
                self.found += oracle.receive(output)
            self.found += oracle.end(
                Snapshot({POOL: free}, running, in_flight), lambda: {POOL: cached}
            )
        except Violation as violation:
            self.found.append(violation)
        return [violation.name for violation in self.found]


def test_the_answer_follows_from_the_prompt_and_a_stop_token_ends_it():
    script = Script(stop=2)
    script.submit("b", new=12)
    script.submit("c", token=1, new=12)
    a, b, other = (script.oracle.requests[name].answer for name in "abc")
    assert (a, len(b)) == (b[:2], 12)
    assert other != b
    assert script.oracle.prompt_of(c.Follow("d", "a", (Tokens(1, 1),))) == bytes(3) + a + b"\1"


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"tokens": [0, 0, 1]}, "input.wrong"),
        ({"tokens": [0, 0]}, "input.wrong"),
        ({"writes": (np.array([1, 2]),)}, "input.wrong"),
        ({"tables": (np.array([1, 2]),)}, "input.wrong"),
        ({"other_stops": (2,)}, "input.wrong"),
        ({"start": 3}, "input.wrong"),
        ({"writes": (np.array([1, 2, 0]),)}, "page.invalid"),
        ({"writes": (np.array([1, 2, 33]),)}, "page.invalid"),
        ({"writes": (np.array([1, 2, 2]),)}, "page.owned_twice"),
        ({"tables": (np.array([2, 1, 3]),)}, "data.wrong"),
        ({"tables": (np.array([1, 2, 99]),)}, "data.wrong"),
        ({"tables": (np.array([1, 2, -30]),)}, "data.wrong"),
    ],
)
def test_a_bad_row(changes, name):
    script = Script()
    assert script.step(script.row(0, 3)._replace(**changes)) == [name]


def test_a_request_on_its_way_out_may_run_other_tokens_but_nobody_may_reuse_their_kv():
    script = Script()
    script.submit("b")
    assert script.step(script.row(0, 3, tokens=[0, 9, 9], is_ending=True)) == []
    assert script.step(script.row(2, 3, "b", [1, 2, 8])) == ["data.wrong"]


def test_two_requests_may_read_one_slot_in_a_step_but_not_write_it():
    script = Script()
    script.submit("b")
    assert script.step(script.row(2, 3, "b", [1, 2, 9]), script.row(0, 3)) == []
    assert script.step(script.row(3, 4), script.row(3, 4, "b")) == ["page.owned_twice"]


def test_a_wrong_read_names_whose_kv_it_is():
    script = Script()
    script.submit("b", token=1)
    script.step(script.row(0, 3, "b"))
    assert script.step(script.row(1, 3, table=[1, 8, 9])) == ["data.wrong"]
    assert "a[0], in full slot 1: expected its own KV, actual that of b[0]" in str(script.found[0])


@pytest.mark.parametrize(
    ("group", "first_read"),
    [(FullAttention(POOL), 0), (SlidingWindow(POOL, 3), 5), (ChunkedLocal(POOL, 4), 4)],
)
def test_each_kind_of_group_reads_exactly_its_keys(group, first_read):
    for junk_count, found in ((first_read, []), (first_read + 1, ["data.wrong"])):
        script = Script(group)
        script.step(script.row(0, 7))
        assert (
            script.step(script.row(7, 8, table=[30] * junk_count + EVERY_PAGE[junk_count:8]))
            == found
        )


def test_nothing_from_before_a_flush_may_be_read():
    script = Script()
    script.step(script.row(0, 3))
    script.oracle.flushed()
    assert script.step(script.row(3, 4)) == ["data.wrong"]


@pytest.mark.parametrize(
    ("free", "name"),
    [([3], "page.freed_while_held"), ([9, 9], "page.free_twice"), ([0], "page.invalid")],
)
def test_a_bad_free_list(free, name):
    script = Script()
    assert script.step(script.row(0, 3), free=free) == [name]


@pytest.mark.parametrize(
    ("in_flight", "is_running", "found"),
    [(0, True, []), (1, True, ["page.freed_while_held"]), (1, False, [])],
)
def test_a_running_request_keeps_what_its_step_in_flight_reads(in_flight, is_running, found):
    script = Script(SlidingWindow(POOL, 2))
    running = None if is_running else {}
    assert script.step(script.row(0, 3), free=[1], running=running, in_flight=in_flight) == found


@pytest.mark.parametrize(
    ("cached", "has_flushed", "found"),
    [
        (Cached([1, 2], [], 2), False, []),
        (Cached([1]), False, ["page.leaked"]),
        (Cached([1, 2]), True, ["page.leaked"]),
        (Cached([1], [2]), False, ["lock.leaked"]),
        (Cached([1, 2, 3]), False, ["page.freed_while_held"]),
        (Cached([1, 2, 2]), False, ["page.owned_twice"]),
        (Cached([0, 1, 2]), False, ["page.invalid"]),
        (Cached([1, 2], [], 3), False, ["size.wrong"]),
    ],
)
def test_every_page_is_back_at_rest(cached, has_flushed, found):
    script = Script(new=1)
    script.step(script.row(0, 3), script.answer(0, 1, Ending.LENGTH))
    if has_flushed:
        script.oracle.flushed()
    assert script.step() == []  # Its last frees may come an iteration late.
    assert script.step(free=EVERY_PAGE[2:], cached=cached) == found


@pytest.mark.parametrize(
    ("options", "count", "ending", "found"),
    [
        ({"new": 2}, 2, Ending.LENGTH, []),
        ({"new": 2}, 1, Ending.LENGTH, ["output.wrong"]),
        ({"new": 2}, 3, Ending.LENGTH, ["output.wrong"]),
        ({"new": 2}, 2, Ending.STOP, ["output.wrong"]),
        ({"new": 30}, 20, Ending.LENGTH, []),  # The pool is tight for it.
        ({"stop": 2}, 2, Ending.STOP, []),
        ({"stop": 2}, 2, Ending.LENGTH, ["output.wrong"]),
        ({"stop": 2}, 3, None, ["output.wrong"]),
        ({"stop": 2, "new": 2}, 2, Ending.LENGTH, []),  # Both reasons are true.
        ({}, 0, Ending.ABORTED, ["output.wrong"]),
        ({}, 0, Ending.NO_ROOM, ["refusal.needless"]),
        ({"new": 30}, 0, Ending.NO_ROOM, []),
        ({}, 0, Ending.SHED, []),
    ],
)
def test_a_request_ends_with_the_right_tokens_for_the_true_reason(options, count, ending, found):
    script = Script(**options)
    assert script.step(script.answer(0, count, ending)) == found


@pytest.mark.parametrize(("length", "found"), [(1, ["refusal.needless"]), (20, [])])
def test_a_refusal_is_needless_if_all_requests_fit_together(length, found):
    script = Script(new=1)
    script.submit("b", length=length)
    assert script.step(Output("a", [], Ending.NO_ROOM)) == found


def test_a_result_that_is_never_taken_does_not_put_off_the_check_at_rest():
    script = Script()
    script.step(Output("a", [], Ending.SHED))
    assert [script.step(in_flight=1) for _ in range(PATIENCE + 2)][-1] == ["page.leaked"]


def test_a_request_that_ends_as_it_arrives_has_the_pages_checked_again():
    script = Script()
    script.step(Output("a", [], Ending.SHED))
    assert [script.step(free=EVERY_PAGE) for _ in range(3)][-1] == []
    script.submit("b")
    script.step(Output("b", [], Ending.SHED))
    assert [script.step(free=EVERY_PAGE[1:]) for _ in range(2)][-1] == ["page.leaked"]


@pytest.mark.parametrize(("order", "found"), [(1, []), (-1, ["output.wrong"])])
def test_each_token_has_its_own_extra(order, found):
    script = Script(new=2, extra=c.Extra.LOGPROBS)
    output = script.answer(0, 2, Ending.LENGTH)
    assert script.step(output._replace(extras=output.tokens[::order])) == found


def test_other_tokens_and_other_requests_are_wrong():
    assert Script().step(Output("a", [7])) == ["output.wrong"]
    assert Script().step(Output("nobody", [])) == ["output.wrong"]


@pytest.mark.parametrize("ending", [None, Ending.SHED])
def test_nothing_follows_the_end(ending):
    script = Script()
    assert script.step(Output("a", [], Ending.SHED), script.answer(0, 1, ending)) == [
        "output.after_end"
    ]


@pytest.mark.parametrize(
    ("has_ended", "name"), [(False, "stall.abort"), (True, "request.outlived")]
)
def test_a_request_leaves_the_batch_after_its_abort_or_its_end(has_ended, name):
    script = Script()
    script.oracle.send(c.Abort("a"))
    script.step(Output("a", [], Ending.ABORTED)) if has_ended else None
    for position in range(LATE_ROWS):
        assert script.step(script.row(position, position + 1)) == []
    assert script.step(script.row(LATE_ROWS, LATE_ROWS + 1)) == [name]


def test_a_request_retracted_after_its_abort_may_compute_its_prompt_again():
    script = Script()
    script.submit("b", length=20)
    for command in (c.Abort("b"), c.Pause(), c.Resume()):
        script.oracle.send(command)
    for position in range(20):
        assert script.step(script.row(position, position + 1, "b")) == []


def test_idling_is_a_stall_unless_paused_and_is_named_once_for_each_request():
    script = Script()
    script.submit("b", length=30)
    script.oracle.send(c.Pause())
    assert [script.step() for _ in range(2 * PATIENCE)][-1] == []
    script.oracle.send(c.Resume())
    assert [script.step() for _ in range(PATIENCE - 1)][-1] == []
    assert [script.step() for _ in range(2 * PATIENCE)][-1] == ["stall.waiting"]
    script.oracle.send(c.Abort("b"))
    script.step(Output("b", [], Ending.ABORTED))
    assert [script.step() for _ in range(PATIENCE)][-1] == ["stall.waiting"] * 2
    assert [str(stall.differences[0].subject) for stall in script.found] == [
        "b, waiting, with the full pool tight for it",
        "a, waiting, with room in every pool",
    ]


def test_computing_the_same_again_and_again_is_a_livelock():
    script = Script()
    assert [script.step(script.row(0, 3)) for _ in range(10)][-1] == []
    assert [script.step(script.row(0, 3)) for _ in range(30)][-1] == ["stall.livelock"]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (c.Submit("a", (Tokens(0, 1),)), "already"),
        (c.Submit("b", ()), "empty"),
        (c.Submit("b", (Tokens(256, 1),)), "below 256"),
        (c.Submit("b", (Tokens(0, 999_999_999),)), "at most"),
        (c.Submit("b", (Tokens(0, 1),), new=999_999_999), "at most"),
        (c.Submit("b", (Tokens(0, 1),), stop=2), "beyond the answer"),
        (c.Submit("b", (Tokens(0, 1),), stop=1, eos=c.EndOfSequence.IGNORED), "no stop token"),
        (c.Submit("b", (Tokens(0, 1),), priority=1), "priority feature"),
        (c.Follow("b", "z", ()), "no request z"),
        (c.Abort("z"), "no request z"),
        (c.Resume(), "not paused"),
    ],
)
def test_what_no_client_can_do(command, reason):
    with pytest.raises(Illegal, match=reason):
        Script().oracle.check(command)


def test_a_late_step_may_find_other_slots_only_if_they_hold_the_same():
    script = Script()
    row = script.row(0, 3)
    assert script.step(row) == []
    oracle = script.oracle
    oracle.restore(POOL, [9], oracle.memory.read(POOL, [2]))
    oracle.reread(row, (np.array([1, 9, 3]),))
    with pytest.raises(Violation, match=r"stream\.unordered(?s:.*)a\[2\]"):
        oracle.reread(row, (np.array([1, 2, 9]),))


def test_a_copy_from_the_host_writes_no_padding():
    with pytest.raises(Violation, match=r"page\.invalid"):
        Script().oracle.restore(POOL, [0], np.array([5]))


def test_copies_excuse_a_wait_but_not_for_ever():
    oracle, iterations = Script().oracle, 0
    while not list(oracle.end(Snapshot({POOL: EVERY_PAGE}, {}, is_copying=True), dict)):
        iterations += 1
    assert iterations == COPYING_PATIENCE + PATIENCE - 1


def test_only_a_request_that_has_run_may_wait_with_a_state():
    script, snapshot = Script(), Snapshot({POOL: []}, {}, queued_states={"a": (POOL, 7)})
    with pytest.raises(Violation, match=r"refusal\.changed_state"):
        script.oracle.inspect(snapshot)
    script.step(script.row(0, 3))
    script.oracle.inspect(snapshot)
