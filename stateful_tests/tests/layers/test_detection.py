"""The machines find faults that they know nothing of, and fail as a person would want."""

import logging
from dataclasses import replace

import hypothesis
import pytest
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.stateful import run_state_machine_as_test

import kvpool.contracts
from kvcheck.layers.trace_format import read_trace
from kvcheck.lockstep.machine import RULES_PER_EXAMPLE
from kvcheck.model.configuration import Configuration
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvoracle import Variant, Violation, legality
from kvoracle import properties as p
from machine_test import check_as_test, machine_factory

FIND_ONE = {
    "max_examples": 1000,
    "phases": [hypothesis.Phase.generate],
    "database": None,
    "derandomize": True,
}
STRICT = Configuration(
    "allocator", Variant.HYBRID, 1, (("contracts", "strict"), ("backend", "torch"))
)
BREAKER = replace(STRICT, breaks_contracts=True)


@pytest.fixture
def faulty():
    return LoadedTarget(load_target("faulty_engines:build", "cpu"))


@pytest.fixture
def builtin():
    return LoadedTarget(load_target("builtin", "cpu"))


def with_fault(fault, page_size=1):
    return Configuration("allocator", Variant.HYBRID, page_size, (("fault", fault),))


@pytest.mark.parametrize(
    ("fault", "page_size", "violation"),
    [
        ("Raises", 2, p.CrashException),
        ("Filters", 1, p.SyncHostWait),
        ("RunsAnUnknownOperation", 1, p.SyncUnknownOperation),
        ("SettlesEagerly", 4, p.SyncNeedlessSettle),
        ("LeaksPeers", 1, p.PageLeaked),
        ("ReadsItsArgumentLate", 1, p.PageInvalid),
        ("ReusesItsResult", 3, p.ResultRewritten),
        ("SortsItsArgument", 1, p.ArgumentRewritten),
        ("MovesTheMapping", 1, p.MappingReplaced),
        ("RefusesAnExactFit", 1, p.RefusalNeedless),
        ("LaunchesBeforeRefusing", 1, p.RefusalLaunched),
    ],
)
def test_a_fault_is_found_shrunk_saved_and_replays(faulty, tmp_path, fault, page_size, violation):
    with pytest.raises(violation) as caught:
        check_as_test(faulty, with_fault(fault, page_size), tmp_path, **FIND_ONE)
    (path,) = tmp_path.iterdir()
    trace = read_trace(path).trace
    assert len(trace.steps) <= 5
    assert f"kvcheck replay {path} faulty_engines:build" in caught.value.__notes__[-1]
    assert "\x1b" not in caught.value.__notes__[-1]
    assert violation in [type(failure.violation) for failure in faulty.replay(trace).failures]


@pytest.mark.parametrize(
    ("fault", "invariant", "last_call", "length"),
    [
        ("LeaksPeers", "free_lists_are_equal", "free_segments(call='free_segments ", 2),
        ("MovesTheMapping", "mapping_is_equal", "group_clear_or_ask(call='clear')", 2),
        ("Filters", "zero_syncs", "free_segments(call='free_segment ", 2),
    ],
)
@pytest.mark.slow
def test_hypothesis_alone_shrinks_to_calls_that_break_an_invariant(
    faulty, fault, invariant, last_call, length
):
    phases = [hypothesis.Phase.generate, hypothesis.Phase.shrink]
    settings = hypothesis.settings(**FIND_ONE | {"phases": phases, "report_multiple_bugs": False})
    machine = machine_factory(faulty, with_fault(fault))
    with pytest.raises(Violation) as caught:
        run_state_machine_as_test(lambda: machine(), settings=settings)
    assert invariant in [entry.name for entry in caught.traceback]
    calls = [line for line in caught.value.__notes__ if "(call='" in line]
    assert calls[-1].startswith(f"state.{last_call}")
    assert len(calls) <= length


@pytest.mark.slow
def test_hypothesis_keeps_two_faults_apart(faulty, tmp_path):
    phases = [hypothesis.Phase.generate, hypothesis.Phase.shrink]
    settings = {**FIND_ONE, "phases": phases, "derandomize": False}
    for _ in range(30):  # After one fault, Hypothesis looks for another only briefly.
        with pytest.raises((Violation, ExceptionGroup)) as caught:
            check_as_test(faulty, with_fault("Raises+Filters"), tmp_path, **settings)
        if caught.errisinstance(ExceptionGroup):
            break
    assert {type(error) for error in caught.value.exceptions} == {p.CrashException, p.SyncHostWait}


def test_each_configuration_has_a_database_key_of_its_own(faulty, tmp_path):
    database = InMemoryExampleDatabase()
    settings = {**FIND_ONE, "database": database, "derandomize": False}
    keys = []
    for page_size in (1, 2):
        with pytest.raises(Violation):
            check_as_test(faulty, with_fault("Raises", page_size), tmp_path, **settings)
        keys.append({key for key, examples in database.data.items() if examples})
    assert set() < keys[0] < keys[1]


def test_the_profile_keeps_its_randomness_and_database_even_in_ci():
    assert not hypothesis.settings().derandomize
    assert hypothesis.settings().database is not None


def test_examples_reach_their_full_length(builtin):
    machines = []

    def build_machine():
        machines.append(machine_factory(builtin, STRICT)())
        return machines[-1]

    settings = hypothesis.settings(max_examples=15, stateful_step_count=RULES_PER_EXAMPLE)
    run_state_machine_as_test(build_machine, settings=settings)
    assert max(len(machine.lockstep.steps) for machine in machines) > RULES_PER_EXAMPLE // 2


def _silent(check):
    return lambda self, contract, holds: None


def _twice(check):
    def twice(self, contract, holds):
        try:
            check(self, contract, holds)
        finally:
            if not getattr(self, "again", False):
                self.again = True
                self.check(contract, holds)
                self.again = False

    return twice


@pytest.mark.parametrize(
    ("spoil", "violation"), [(_silent, p.ContractMissed), (_twice, p.ContractMisfired)]
)
def test_the_breaker_sees_a_spoilt_contract(builtin, monkeypatch, tmp_path, spoil, violation):
    contracts = kvpool.contracts.Contracts
    monkeypatch.setattr(contracts, "check", spoil(contracts.check))
    with pytest.raises(violation):
        check_as_test(builtin, BREAKER, tmp_path, **FIND_ONE)
    assert logging.root.manager.disable == logging.NOTSET


def test_the_breaker_sees_a_contract_that_blames_the_wrong_slots(builtin, monkeypatch, tmp_path):
    spread = kvpool.audit.spread_over_slots
    monkeypatch.setattr(kvpool.audit, "spread_over_slots", lambda *a: spread(*a).flip(0))
    with pytest.raises(p.ContractMisfired):
        check_as_test(builtin, BREAKER, tmp_path, **FIND_ONE)


@pytest.mark.parametrize("contract", legality.CONTRACTS)
def test_the_breaker_breaks_every_contract(builtin, monkeypatch, tmp_path, contract):
    check = kvpool.contracts.Contracts.check
    monkeypatch.setattr(
        kvpool.contracts.Contracts,
        "check",
        lambda self, which, holds: which.name == contract or check(self, which, holds),
    )
    with pytest.raises(p.ContractMissed, match=contract):
        check_as_test(builtin, replace(BREAKER, page_size=4), tmp_path, **FIND_ONE)
