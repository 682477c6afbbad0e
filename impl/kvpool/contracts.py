"""The caller's obligations, and what happens at each check level when one is broken."""

import logging
import os
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from kvpool.transfer import Counters

CheckLevel: TypeAlias = Literal["off", "warn", "strict"]

LEVEL_VARIABLE = "KVPOOL_INVARIANT_CHECK"
_LEVELS: tuple[CheckLevel, ...] = ("off", "warn", "strict")

logger = logging.getLogger("kvpool")


@dataclass(frozen=True)
class Contract:
    name: str
    fatal: bool
    """A fatal contract asserts at warn too. The others are guards, which count and log there."""
    breach: str


PAGE_HELD = Contract("pool.page_held", True, "a free names a page that is not held")
PEER_MAPPED = Contract("swa.peer_mapped", True, "an SWA-side free names a slot that has no peer")
PEER_RELEASED = Contract(
    "swa.peer_released", False, "a full-only free names a page that still has a peer"
)
_GUARDS = (PEER_RELEASED,)


def resolve_level(check_level: object) -> CheckLevel:
    """Return the level asked for, or the environment's if that is None."""
    if check_level is None:
        return _level_from_environment()
    for level in _LEVELS:
        if check_level == level:
            return level
    raise ValueError(f"check_level must be 'off', 'warn', 'strict' or None, not {check_level!r}")


def _level_from_environment() -> CheckLevel:
    setting = os.environ.get(LEVEL_VARIABLE, "")
    spelling = setting.strip().lower() or "off"
    for number, level in enumerate(_LEVELS):
        if spelling in (level, str(number)):
            return level
    raise ValueError(f"{LEVEL_VARIABLE} must be 0, 1, 2, off, warn or strict, not {setting!r}")


class Contracts:
    """Reacts to broken contracts without waiting for the device."""

    def __init__(self, level: CheckLevel, device: torch.device) -> None:
        self._level = level
        self._offences = {guard: Counters(1, device) for guard in _GUARDS if level == "warn"}
        self._logged = dict.fromkeys(self._offences, 0)

    @property
    def level(self) -> CheckLevel:
        """Fixed for life, because no record of held pages is kept at level off."""
        return self._level

    def check(self, contract: Contract, holds: Tensor) -> None:
        """Enforce `contract`. `holds` has one bool for each slot named, false where it offends."""
        if contract.fatal or self._level == "strict":
            torch._assert_async(holds.all(), f"{contract.name}: {contract.breach}")
            return
        offences = self._offences[contract]
        offences.on_device.add_(holds.logical_not().sum())
        offences.send()
        self._log_new(contract, offences.peek()[0])

    def violations(self) -> dict[str, int]:
        """Return the offending slots counted so far for each guard that has any. This may wait."""
        counts = {}
        for guard, offences in self._offences.items():
            if slot_count := offences.wait()[0]:
                self._log_new(guard, slot_count)
                counts[guard.name] = slot_count
        return counts

    def _log_new(self, guard: Contract, slot_count: int) -> None:
        if slot_count > self._logged[guard]:
            self._logged[guard] = slot_count
            logger.warning("%s: %s (%d slots so far)", guard.name, guard.breach, slot_count)
