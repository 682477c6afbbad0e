"""The demands on recurrent state, drafts, loads, salts and reference counts."""

import numpy as np
import pytest

from kvoracle import Geometry, Illegal, Variant
from kvoracle.properties import PROPERTIES
from kvoracle.scheduler import commands as c
from kvoracle.scheduler.groups import DraftLayer, FullAttention, Pool, Recurrent
from kvoracle.scheduler.observed import (
    Counts,
    Drafting,
    Ending,
    Load,
    Output,
    Row,
    Snapshot,
    StateUse,
    Terms,
)
from kvoracle.scheduler.oracle import SchedulerOracle
from kvoracle.scheduler.progress import PATIENCE
from kvoracle.tokens import Tokens

POOL = Pool("KV", 32, 1)
TABLE, DRAFT_TABLE = np.arange(1, 13), np.arange(13, 25)
GEOMETRY = Geometry(Variant.SINGLE, 1, 32, speculation=True, transfer=True)


def serving(*groups, **options):
    """An oracle that has the requests a and b, each with the same prompt of 4 tokens."""
    oracle = SchedulerOracle(GEOMETRY, groups or [FullAttention(POOL)], Terms(12, salts=True))
    oracle.send(c.Submit("a", (Tokens(0, 4),), new=8, **options))
    oracle.send(c.Submit("b", (Tokens(0, 4),), new=8))
    oracle.begin()
    return oracle


def row(oracle, start, stop, name="a", **changes):
    tables = (TABLE,) * len(oracle.attention)
    tokens = list(oracle.requests[name].text.tokens(start, stop))
    writes = tuple(table[start:stop] for table in tables)
    return Row(name, start, stop, tokens, writes, tables)._replace(**changes)


def run(oracle, *rows):
    sampled = []
    assert list(oracle.forward(rows, sampled)) == []
    return sampled


def end(oracle, free=(), running=None, **more):
    snapshot = Snapshot({POOL: free}, running or {}, **more)
    return [violation.name for violation in oracle.end(snapshot, dict)]


def raises(name):
    return pytest.raises(PROPERTIES[name])


def test_a_prefix_is_shared_only_under_the_same_salt():
    run(oracle := serving(), row(oracle, 0, 4))
    run(oracle, row(oracle, 3, 4, "b"))
    run(oracle := serving(salt=1), row(oracle, 0, 4))
    with raises("data.wrong"):
        run(oracle, row(oracle, 3, 4, "b"))


def test_a_row_stays_within_the_context_and_an_answer_is_not_cut_short_of_it():
    oracle = serving()
    with raises("input.wrong"):
        run(oracle, row(oracle, 0, 13, writes=(np.arange(1, 14),), tables=(np.arange(1, 14),)))
    with raises("output.wrong"):
        list(oracle.receive(Output("b", oracle.requests["b"].answer[:7], Ending.LENGTH)))


def state_row(oracle, start, stop, reads, *writes, name="a", **changes):
    return row(oracle, start, stop, name, states=(StateUse(reads, writes),), **changes)


@pytest.mark.parametrize(
    ("start", "reads", "name"),
    [
        (2, [1], None),
        (4, [2], None),
        (2, [2], "data.wrong"),
        (2, [3], "data.wrong"),
        (2, [], "input.wrong"),
        (0, [], None),
        (0, [3], None),
        (0, [1], "data.wrong"),
    ],
)
def test_a_row_starts_from_the_state_after_its_prefix(start, reads, name):
    oracle = serving(Recurrent(POOL))
    run(oracle, state_row(oracle, 0, 4, [], (2, 1), (4, 2)))
    again = state_row(oracle, start, 5, reads, (5, 9), name="b")
    if name is None:
        assert run(oracle, again) == [[oracle.requests["b"].answer[1]]]
    else:
        with raises(name):
            run(oracle, again)


def test_a_state_is_read_before_the_same_step_writes_it():
    oracle = serving(Recurrent(POOL))
    with raises("data.wrong"):
        run(oracle, state_row(oracle, 0, 2, [], (2, 1)), state_row(oracle, 2, 4, [1], name="b"))


@pytest.mark.parametrize(
    ("writes", "name"),
    [([(4, 0)], "page.invalid"), ([(3, 1), (4, 1)], "page.owned_twice"), ([(5, 1)], "input.wrong")],
)
def test_where_a_state_may_be_written(writes, name):
    oracle = serving(Recurrent(POOL))
    with raises(name):
        run(oracle, state_row(oracle, 0, 4, [], *writes))


def test_a_state_follows_a_copy_and_its_page_is_held():
    oracle = serving(Recurrent(POOL))
    run(oracle, state_row(oracle, 0, 4, [], (4, 1)))
    oracle.memory.copy(POOL, [1], [2])
    run(oracle, state_row(oracle, 4, 5, [2], (5, 2)))
    assert end(oracle, free=[1], running={"a": ()}) == []
    with raises("page.freed_while_held"):
        end(oracle, free=[2], running={"a": ()})
    oracle.memory.clear(POOL, [2])
    with raises("data.wrong"):
        run(oracle, state_row(oracle, 5, 6, [2], (6, 2)))


def test_drafts_are_accepted_up_to_the_first_wrong_one_and_the_rest_leave_junk():
    oracle = serving()
    answer = list(oracle.requests["a"].answer)
    run(oracle, row(oracle, 0, 4))
    guessed = row(oracle, 4, 8, tokens=[*answer[:2], 0, answer[3]], drafts=3)
    assert run(oracle, guessed) == [answer[1:3]]
    with raises("data.wrong"):
        run(oracle, row(oracle, 7, 8))


@pytest.mark.parametrize("changes", [{"drafts": 2}, {"drafts": 1, "tokens": [1, 1]}])
def test_a_row_of_drafts_begins_with_a_true_token(changes):
    oracle = serving()
    with raises("input.wrong"):
        run(oracle, row(oracle, 0, 2, **changes))


@pytest.mark.parametrize(("drafts", "right"), [(c.Drafts.RIGHT, 3), (c.Drafts.WRONG, 0)])
def test_the_request_says_how_the_drafter_guesses(drafts, right):
    run(oracle := serving(drafts=drafts), row(oracle, 0, 4))
    [guesses] = oracle.draft([Drafting("a", 3)])
    answer = oracle.requests["a"].answer
    assert sum(a == b for a, b in zip(guesses, answer[1:4], strict=True)) == right


def test_a_draft_layers_slot_depends_on_the_next_token():
    oracle = serving(FullAttention(POOL), DraftLayer(POOL))
    oracle.send(c.Submit("c", (Tokens(0, 3), Tokens(1, 1))))
    run(oracle, row(oracle, 0, 4))
    oracle.draft([Drafting("a", 1, 6, (DRAFT_TABLE,))])
    run(oracle, row(oracle, 3, 4, "b"))
    oracle.draft([Drafting("b", 1, 6, (DRAFT_TABLE,))])
    with raises("input.wrong"):
        oracle.draft([Drafting("b", 1, 6, (DRAFT_TABLE[:5],))])
    run(oracle, row(oracle, 3, 4, "c"))  # The target's KV of that prefix is right for it.
    with raises("data.wrong"):
        oracle.draft([Drafting("c", 1, 4, (DRAFT_TABLE,))])


def loading():
    (oracle := serving()).load(Load("a", 0, 3, (TABLE,)), 0)
    return oracle


@pytest.mark.parametrize(("arrived", "start"), [(3, 3), (2, 2), (0, 0)])
def test_a_request_goes_on_from_no_further_than_its_load_has_come(arrived, start):
    (oracle := loading()).landed("a", arrived)
    run(oracle, row(oracle, start, 4))
    (oracle := loading()).landed("a", arrived)
    with raises("data.wrong"):
        run(oracle, row(oracle, start + 1, 5))


def test_a_load_on_its_way_is_not_read_written_or_freed():
    with raises("data.wrong"):
        run(oracle := loading(), row(oracle, 3, 4))
    with raises("page.owned_twice"):
        run(oracle := loading(), row(oracle, 0, 4, "b"))
    with raises("page.owned_twice"):
        loading().memory.copy(POOL, [9], [2])
    with raises("page.freed_while_held"):
        end(loading(), free=[3])


def test_a_load_waits_for_the_steps_that_use_its_pages():
    run(oracle := serving(), row(oracle, 0, 4, "b"))
    with raises("page.owned_twice"):
        oracle.load(Load("a", 0, 3, (TABLE,)), steps_in_flight=1)
    oracle.load(Load("a", 0, 3, (TABLE,)), steps_in_flight=0)
    assert oracle.awaited == ["a"]


def test_only_a_request_whose_load_failed_may_fail():
    (oracle := loading()).landed("a", 2)
    assert list(oracle.receive(Output("a", (), Ending.FAILED))) == []
    with raises("output.wrong"):
        list(oracle.receive(Output("b", (), Ending.FAILED)))


def test_waiting_for_a_load_is_a_stall_only_once_it_has_been_let_land():
    oracle = loading()
    assert not any(end(oracle) for _ in range(2 * PATIENCE))
    oracle.send(c.Land("a"))
    assert [end(oracle) for _ in range(PATIENCE)][-1] == ["stall.waiting"]
    with pytest.raises(Illegal, match="no load of a"):
        oracle.check(c.Land("a"))


@pytest.mark.parametrize(
    ("held", "counts", "free_count", "name"),
    [
        ([1, 2, 2], [1, 2], 30, None),
        ([1, 2, 2], [1, 1], 30, "page.miscounted"),
        ([1, 2], [1, 2], 30, "page.miscounted"),
        ([1], [1, 1], 30, "page.leaked"),
        ([1, 2, 3], [1, 1], 30, "page.freed_while_held"),
        ([1, 2, 33], [1, 1], 30, "page.invalid"),
        ([1, 2], [1, 1], 31, "size.wrong"),
    ],
)
def test_reference_counts_and_the_free_list_follow_from_the_holders(held, counts, free_count, name):
    books = {"free": range(3, 33), "counts": {POOL: Counts(counts + [0] * 30, held, free_count)}}
    if name is None:
        assert end(serving(), **books) == []
    else:
        with raises(name):
            end(serving(), **books)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"new": 9}, "at most 12"),
        ({"new": 0}, "at least one token"),
        ({"extra": c.Extra.LOGPROBS}, "no extras"),
    ],
)
def test_what_the_front_end_does_not_let_through(options, reason):
    with pytest.raises(Illegal, match=reason):
        serving().check(c.Submit("c", (Tokens(0, 4),), **options))
