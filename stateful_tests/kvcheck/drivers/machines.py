"""The Hypothesis state machines: a legal caller, and one that breaks contracts.

Each has a single rule, and the generator picks the move. With a rule for each move, Hypothesis
would give `clear` the odds of `alloc`, and would turn allocation off in half of the examples.
"""

import sys
from collections.abc import Callable, Container

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from kvcheck.bench import Bench
from kvcheck.configuration import Configuration
from kvcheck.drivers.walk import Walk
from kvcheck.failures import Exclusion, Failure
from kvcheck.picks import Picks

# Hypothesis ends an example silently once its choices outgrow a fixed buffer, so the steps times
# the bytes of a step must stay well inside that. A test holds this.
STEPS_PER_EXAMPLE = 50
_ENTROPY = st.binary(min_size=12, max_size=12)


def raise_violation(failure: Failure) -> None:
    raise failure.violation


class LegalCaller(RuleBasedStateMachine):
    """If `on_failure` returns, the machine goes on: with a new sequence, where it must."""

    def __init__(
        self,
        bench: Bench,
        configuration: Configuration,
        on_failure: Callable[[Failure], None] = raise_violation,
        excluded: Container[Exclusion] = (),
        is_spent: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__()
        self._begin: Callable[[Picks], Walk] = lambda picks: Walk(
            bench, configuration, picks, excluded
        )
        self._on_failure = on_failure
        self._is_spent = is_spent
        self._exception_outside = sys.exception()

    @initialize(entropy=_ENTROPY)
    def build_pools(self, entropy: bytes) -> None:
        self.walk = self._begin(Picks(entropy))

    @rule(entropy=_ENTROPY)
    def call(self, entropy: bytes) -> None:
        # Zeros mean no step. Hypothesis opens every run with an example of nothing else, and
        # shrinks towards them.
        if not any(entropy) or self._is_spent():
            return
        picks = Picks(entropy)
        if self.walk.lockstep.ended:
            self.walk = self._begin(picks)
        for failure in self._step(picks):
            self._on_failure(failure)

    def teardown(self) -> None:
        # Hypothesis calls this on the way out of a failed or abandoned example too.
        if sys.exception() is not self._exception_outside or not hasattr(self, "walk"):
            return
        hypothesis.target(len(self.walk.lockstep.reached), label="hard cases")
        draining = self.walk.drain()
        while not self._is_spent() and (failures := next(draining, None)) is not None:
            for failure in failures:
                self._on_failure(failure)

    def _step(self, picks: Picks) -> list[Failure]:
        return self.walk.step(picks)


class ContractBreaker(LegalCaller):
    """Reaches a state by legal calls, then makes one that breaks exactly one contract."""

    def _step(self, picks: Picks) -> list[Failure]:
        return self.walk.breach(picks) if picks.one_in(10) else self.walk.step(picks)


def machine_for(configuration: Configuration) -> type[LegalCaller]:
    return ContractBreaker if configuration.breaks_contracts else LegalCaller
