"""Sees which of an allocator's contracts fire, and for which slots."""

from typing import Any, NamedTuple

from torch import Tensor


class Firing(NamedTuple):
    contract: str
    offends: list[bool]  # One flag for each slot named.
    enforced: bool  # It asserted, or was counted.


class ContractProbe:
    """Wraps `check(contract, holds)` on an object shaped like kvpool's `Contracts`."""

    def __init__(self, contracts: Any, emulated: bool) -> None:
        self.expects_breach = False
        self._contracts = contracts
        self._emulated = emulated
        self._enforce = contracts.check
        self._checks: list[tuple[str, Tensor, bool]] = []
        contracts.check = self._check

    def take_firings(self) -> list[Firing]:
        """Those since the last call. Reads the device."""
        checks, self._checks = self._checks, []
        firings = []
        for name, holds, asserted in checks:
            offends = [not value for value in holds.tolist()]
            if any(offends) or (asserted and self._emulated):
                counted = not asserted and self._contracts.violations().get(name) == sum(offends)
                firings.append(Firing(name, offends, asserted or counted))
        return firings

    def _check(self, contract: Any, holds: Tensor) -> None:
        # A failed assert would poison a real device, so there it is taken on trust. The
        # allocator's own tests see it fail, in a child process.
        asserted = self.expects_breach and not self._emulated
        if not asserted:
            try:
                self._enforce(contract, holds)
            except RuntimeError as error:
                # On a GPU the call would go on, and might fire a second contract.
                if contract.name not in str(error):
                    raise
                asserted = True
        self._checks.append((contract.name, holds, asserted))
