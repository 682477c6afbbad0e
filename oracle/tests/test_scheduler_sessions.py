"""What a session's next turn is, and when its pages must be back."""

import pytest

from kvoracle import Geometry, Illegal, Variant, properties
from kvoracle.scheduler import commands as c
from kvoracle.scheduler.groups import FullAttention, Pool
from kvoracle.scheduler.observed import Ending, Output, Snapshot, Terms
from kvoracle.scheduler.oracle import SchedulerOracle
from kvoracle.tokens import Tokens

POOL = Pool("KV", 32, 1)
NEXT = c.Turn("b", "s", (Tokens(1, 2),))


def in_a_turn(streaming=True):
    geometry = Geometry(Variant.SINGLE, 1, 32, streaming=streaming)
    oracle = SchedulerOracle(geometry, [FullAttention(POOL)], Terms())
    oracle.check(first := c.Turn("a", "s", (Tokens(0, 3),), new=2))
    oracle.send(first)
    return oracle


def end(oracle, ending):
    assert not list(oracle.receive(Output("a", oracle.requests["a"].answer, ending)))


def test_a_turn_follows_the_latest_that_was_answered():
    end(oracle := in_a_turn(), Ending.LENGTH)
    assert oracle.prompt_of(NEXT) == bytes(3) + oracle.requests["a"].answer + b"\1\1"


def test_an_aborted_turn_leaves_no_trace():
    (oracle := in_a_turn()).send(c.Abort("a"))
    end(oracle, Ending.ABORTED)
    assert oracle.prompt_of(NEXT) == b"\1\1"


def test_what_no_client_may_do():
    with pytest.raises(Illegal, match="needs the streaming feature"):
        in_a_turn(streaming=False)
    with pytest.raises(Illegal, match="has no other"):
        (oracle := in_a_turn()).check(NEXT)
    oracle.send(c.Close("s"))
    end(oracle, Ending.LENGTH)
    for command in (NEXT, c.Close("s")):
        with pytest.raises(Illegal, match="open"):
            oracle.check(command)


def test_a_session_may_keep_pages_until_it_is_closed():
    def idle():
        for _ in range(4):
            oracle.begin()
            assert not list(oracle.end(Snapshot({POOL: range(5, 33)}, {}), dict))

    end(oracle := in_a_turn(), Ending.LENGTH)
    idle()
    oracle.send(c.Close("s"))
    with pytest.raises(properties.PageLeaked):
        idle()


@pytest.mark.parametrize(("history", "names"), [(3, ["refusal.needless"]), (20, [])])
def test_a_session_excuses_a_refusal_only_by_the_room_that_it_takes(history, names):
    (oracle := in_a_turn()).sessions["s"].history = bytes(history)
    assert [each.name for each in oracle.receive(Output("a", (), Ending.NO_ROOM))] == names
