"""Sets the survivors against the reasons on record."""

import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

GOAL = 95  # Percent.
HARMLESS = ("equivalent", "policy", "performance")
OUT_OF_REACH = ("refusal", "undriven")
CLASSES = (*HARMLESS, *OUT_OF_REACH, "missed")

Verdicts = Mapping[str, str | None]  # By mutant: what caught it, or None.


def read_classes(text: str) -> dict[str, str]:
    """The class of each mutant that survivors.toml names."""
    classes: dict[str, str] = {}
    for group in tomllib.loads(text).get("group", []):
        if group.get("class") not in CLASSES or not group.get("reason") or "mutants" not in group:
            raise ValueError(f"a group needs mutants, a reason and a class of {', '.join(CLASSES)}")
        for name in group["mutants"]:
            if name in classes:
                raise ValueError(f"listed twice: {name}")
            classes[name] = group["class"]
    return classes


@dataclass(frozen=True)
class Score:
    total: int
    caught: int
    crashed: int  # Of those caught.
    classes: dict[str, int]
    unexplained: list[str]
    stale: list[str]  # On record, but caught or no longer made.

    @classmethod
    def of(cls, verdicts: Verdicts, classes: Mapping[str, str]) -> "Score":
        survivors = [name for name, verdict in verdicts.items() if verdict is None]
        counts = Counter(classes.get(name) for name in survivors)
        return cls(
            total=len(verdicts),
            caught=len(verdicts) - len(survivors),
            crashed=sum((verdict or "").startswith("crash.") for verdict in verdicts.values()),
            classes={name: counts[name] for name in CLASSES},
            unexplained=[name for name in survivors if name not in classes],
            stale=[name for name in classes if name not in survivors],
        )

    def percent(self, excused: tuple[str, ...] = HARMLESS + OUT_OF_REACH) -> float:
        counted = self.total - sum(self.classes[name] for name in excused)
        return 100 * self.caught / counted if counted else 100

    @property
    def passes(self) -> bool:
        return self.percent() >= GOAL and not self.unexplained

    def lines(self) -> list[str]:
        counts = {"mutants": self.total, "caught": self.caught, "  by a crash": self.crashed}
        counts |= self.classes | {"unexplained": len(self.unexplained)}
        return [
            *(f"stale: {name}" for name in self.stale),
            *(f"UNEXPLAINED: {name}" for name in self.unexplained),
            *(f"{name:14}{count:6}" for name, count in counts.items()),
            f"{self.percent():.1f}% caught of the harmful ones in reach (the goal is {GOAL}%)",
            f"{self.percent(HARMLESS):.1f}% if {' and '.join(OUT_OF_REACH)} count as missed",
        ]
