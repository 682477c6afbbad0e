"""The allocator oracle on its own: worked examples, legality, laws, and each property firing."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvoracle import AllocatorOracle, AllocatorSnapshot, Geometry, Illegal, Variant, legality
from kvoracle import commands as c
from kvoracle import properties as p
from kvoracle.commands import Growth, Span


def hybrid(page_size=4, pages=4, swa_pages=3):
    return AllocatorOracle(Geometry(Variant.HYBRID, page_size, pages, swa_pages))


def give(oracle, command, slots=None, peers=None):
    """Take a step as a target that chose these slots and peers."""
    oracle.check(command)
    mapping = oracle.mapping.copy()
    if peers:
        mapping[slots[-len(peers) :]] = peers
    oracle.apply(command, slots, mapping)


def live(page_size=4, tokens=6):
    """Run a on the lowest full pages, with peers from SWA page 2 on."""
    oracle = hybrid(page_size, 8, 8)
    slots = list(range(page_size, page_size + tokens))
    give(oracle, c.Extend((Growth("a", tokens),)), slots, [slot + page_size for slot in slots])
    return oracle


def offset_paired():
    oracle = hybrid()
    give(oracle, c.AllocFull(Growth("a", 8)), list(range(4, 12)))
    give(oracle, c.Pair(Span("a", 0, 8), offset=2), list(range(4, 16)))
    return oracle


def facts(oracle):
    return oracle.full.free_pages(), oracle.swa.free_pages(), oracle.mapping.tolist()


def snapshot(oracle, free=None, swa_free=None, entries=None):
    mapping = oracle.mapping.copy()
    for slot, peer in (entries or {}).items():
        mapping[slot] = peer
    return AllocatorSnapshot(
        oracle.full.free_pages() if free is None else free,
        oracle.swa.free_pages() if swa_free is None else swa_free,
        mapping,
    )


def a(start, stop):
    return (Span("a", start, stop),)


def test_initial_state():
    assert facts(hybrid(2, 2, 1)) == ([1, 2], [1], [0, 0, 0, 0, 0, 0, -1])


def test_any_free_pages_are_accepted_and_a_last_page_is_filled_first():
    oracle = hybrid(2, 3, 3)
    give(oracle, c.Extend((Growth("a", 3),)), [6, 7, 2], [4, 5, 6])
    give(oracle, c.Decode(("a",)), [3], [7])
    assert facts(oracle) == ([2], [1], [0, 0, 6, 7, 0, 0, 4, 5, -1])


def test_a_tail_has_peers_and_its_head_has_none():
    oracle = hybrid(2, 3, 1)
    give(oracle, c.ExtendTail(Growth("a", 5), tail=1), [2, 3, 4, 5, 6], [2])
    assert facts(oracle) == ([], [], [0, 0, 0, 0, 0, 0, 2, 0, -1])


def test_naming_one_slot_frees_its_page_and_a_second_swa_free_does_nothing():
    oracle = live()
    give(oracle, c.FreeSwa(a(1, 2)))
    once = facts(oracle)
    assert oracle.mapping[4:12].tolist() == [0, 0, 0, 0, 12, 13, 0, 0]
    assert (2 in once[1], 1 in once[0]) == (True, False)
    give(oracle, c.FreeSwa(a(2, 4)))
    assert facts(oracle) == once


def test_a_peer_moved_in_after_a_grouped_free_survives_the_group():
    oracle = live(1, 2)
    for command in (c.BeginGroup(), c.FreeSwa(a(0, 1)), c.MovePeers(*a(1, 2), *a(0, 1))):
        give(oracle, command)
    assert 2 not in oracle.swa.free_pages()
    give(oracle, c.EndGroup())
    assert oracle.mapping[1:3].tolist() == [3, 0]
    assert oracle.swa.free_pages() == [1, 2, 4, 5, 6, 7, 8]


def test_an_offset_pairing_is_released_over_two_calls_of_a_group():
    oracle = offset_paired()
    assert oracle.mapping[4:12].tolist() == list(range(6, 14))
    give(oracle, c.BeginGroup())
    give(oracle, c.Free(a(0, 1)))
    with pytest.raises(Illegal, match="only partly released"):
        oracle.check(c.EndGroup())
    give(oracle, c.Free(a(7, 8)))
    give(oracle, c.EndGroup())
    assert facts(oracle) == facts(hybrid())


@pytest.mark.parametrize(
    ("variant", "kind", "frees"),
    [
        (Variant.SINGLE, c.Free, True),
        (Variant.SINGLE, c.FreeFull, True),
        (Variant.PURE_SWA, c.Free, True),
        (Variant.PURE_SWA, c.FreeSwa, True),
        (Variant.PURE_SWA, c.FreeFull, False),
    ],
)
def test_the_family(variant, kind, frees):
    oracle = AllocatorOracle(Geometry(variant, 1, 1))
    give(oracle, c.Alloc(Growth("a", 1)), [1])
    give(oracle, kind(a(0, 1)))
    assert oracle.full.free_pages() == ([1] if frees else [])


@pytest.mark.parametrize(
    ("page_size", "before", "command", "reason"),
    [
        (4, [], c.Alloc(Growth("b", 4)), "has no alloc"),
        (4, [], c.Decode(("b",)), "no run b"),
        (4, [], c.Decode(("a", "a")), "twice"),
        (4, [], c.Free(a(0, 7)), "positions 0:6"),
        (4, [], c.FreeFull(a(0, 4)), "swa.peer_released"),
        (4, [], c.FreeSegment(a(1, 4)), "mid-page"),
        (4, [], c.FreeSegments(a(4, 6) + a(0, 4)), "descend"),
        (4, [], c.ExtendTail(Growth("a", 4), tail=4), "page boundaries"),
        (4, [], c.ExtendTail(Growth("b", 8), tail=6), "page boundaries"),
        (4, [], c.Pair(*a(0, 4)), "already has a peer"),
        (4, [], c.EndGroup(), "no group"),
        (4, [c.BeginGroup()], c.BeginGroup(), "nest"),
        (4, [c.FreeSwa(a(4, 5))], c.Decode(("a",)), "no peer"),
        (4, [c.FreeSwa(a(0, 4))], c.FreeSegment(a(0, 4)), "swa.peer_mapped"),
        (4, [c.Free(a(0, 1))], c.Free(a(1, 2)), "pool.page_held"),
        (4, [c.Free(a(0, 1))], c.FreeSwa(a(1, 2)), "not held"),
        (4, [c.BeginGroup(), c.FreeSegment(a(0, 4))], c.Free(a(0, 1)), "pool.page_held"),
        (1, [], c.Free(a(0, 2) + a(1, 2)), "pool.page_held"),
        (1, [c.FreeSwa(a(0, 1))], c.FreeSwa(a(0, 1)), "swa.peer_mapped"),
        (1, [], c.Free(a(0, 1), breaks="pool.page_held"), "does not break"),
    ],
)
def test_illegal_commands(page_size, before, command, reason):
    oracle = live(page_size)
    for step in before:
        give(oracle, step)
    with pytest.raises(Illegal, match=reason):
        oracle.check(command)


@pytest.mark.parametrize(
    "command", [c.FreeSegment(a(0, 8)), c.FreeSwa(a(0, 4)), c.Decode(("a",))], ids=repr
)
def test_what_an_offset_pairing_rules_out(command):
    with pytest.raises(Illegal, match="offset pairing"):
        offset_paired().check(command)


def test_offenders_are_flagged_slot_by_slot():
    oracle = live(1, 3)
    give(oracle, c.FreeSwa(a(1, 2)))
    assert legality.offenders(oracle, c.FreeSwa(a(0, 3))) == {"swa.peer_mapped": [0, 1, 0]}
    assert legality.offenders(oracle, c.FreeFull(a(0, 3))) == {"swa.peer_released": [1, 0, 1]}
    assert legality.offenders(oracle, c.FreeFull(a(1, 2) * 2)) == {"pool.page_held": [0, 1]}


@pytest.mark.parametrize(
    ("changes", "violation"),
    [
        ({"free": [0, 3, 4, 5, 6, 7, 8]}, p.PageInvalid),
        ({"free": [3, 4, 5, 6, 7, 8, 9]}, p.PageInvalid),
        ({"free": [3, 3, 5, 6, 7, 8]}, p.PageFreeTwice),  # The total is right.
        ({"free": [1, 4, 5, 6, 7, 8]}, p.PageFreedWhileHeld),
        ({"swa_free": [1, 2, 4, 5, 6, 7, 8]}, p.PageFreedEarly),
        ({"swa_free": [4, 5, 6, 7, 8]}, p.PageLeaked),
        ({"entries": {5: 9}}, p.PeerStale),
        ({"entries": {10: 14}}, p.PeerStale),  # Past the end of a partly filled page.
        ({"entries": {8: 0}}, p.PeerMissing),
        ({"entries": {8: 13}}, p.PeerWrong),
        ({"entries": {-1: 5}}, p.PeerWrong),
    ],
)
def test_a_snapshot_names_the_property_that_it_breaks(changes, violation):
    oracle = live()
    give(oracle, c.BeginGroup())
    give(oracle, c.FreeSwa(a(0, 4)))
    oracle.compare(snapshot(oracle, free=[8, 3, 7, 4, 6, 5]))
    with pytest.raises(violation):
        oracle.compare(snapshot(oracle, **changes))


@pytest.mark.parametrize(
    ("slots", "peers", "violation"),
    [
        ([4, 5], [4, 5], p.PageOwnedTwice),
        ([12, 13], [8, 9], p.PageOwnedTwice),
        ([0, 1], [4, 5], p.PageInvalid),
        ([13, 14], [4, 5], p.AllocLayout),
        ([12, 16], [4, 5], p.AllocLayout),
        ([12], [4], p.AllocLayout),
        ([12, 13], [0, 0], p.PeerMissing),
    ],
)
def test_an_illegal_choice_of_pages(slots, peers, violation):
    with pytest.raises(violation):
        give(live(), c.Extend((Growth("b", 2),)), slots, peers)


def test_refusals_sizes_and_the_length_of_the_mapping():
    oracle = live()
    fits, too_much = c.Extend((Growth("a", 26),)), c.Extend((Growth("a", 27),))
    oracle.step(too_much, None, snapshot(oracle))
    oracle.step(c.AvailableSize(), 24, snapshot(oracle))
    with pytest.raises(p.RefusalNeedless):
        oracle.step(fits, None, snapshot(oracle))
    with pytest.raises(p.RefusalChangedState):
        oracle.step(too_much, None, snapshot(oracle, free=[4, 5, 6, 7, 8]))
    with pytest.raises(p.SizeWrong):
        oracle.step(c.AvailableSize(), 26, snapshot(oracle))
    with pytest.raises(p.MappingReplaced):
        oracle.compare(snapshot(oracle)._replace(mapping=np.zeros(3, np.int64)))


@st.composite
def states_and_spans(draw):
    page_size = draw(st.sampled_from([1, 2, 3, 4]))
    tokens = draw(st.integers(1, 6 * page_size))
    positions = draw(st.lists(st.integers(0, tokens - 1), unique=True))
    return live(page_size, tokens), tuple(Span("a", at, at + 1) for at in positions)


@settings(max_examples=200)
@given(states_and_spans(), st.booleans())
def test_free_is_free_swa_then_free_full(drawn, grouped):
    both, spans = drawn
    if grouped:
        give(both, c.BeginGroup())
    apart = copy.deepcopy(both)
    give(both, c.Free(spans))
    give(apart, c.FreeSwa(spans))
    give(apart, c.FreeFull(spans))
    assert facts(both) == facts(apart)
    assert both.full.state == apart.full.state


@settings(max_examples=200)
@given(states_and_spans(), st.data())
def test_grouping_changes_only_when_pages_come_back(drawn, data):
    plain, spans = drawn
    grouped, before = copy.deepcopy(plain), facts(plain)
    give(grouped, c.BeginGroup())
    for span in spans:
        if plain.holds(plain.runs["a"], span.start // plain.page_size):
            command = data.draw(st.sampled_from([c.Free, c.FreeSwa]))((span,))
            give(plain, command)
            give(grouped, command)
            assert facts(grouped) == (*before[:2], facts(plain)[2])
    give(grouped, c.EndGroup())
    assert facts(grouped) == facts(plain)
