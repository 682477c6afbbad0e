"""What a command found, and its JSON form. Users script against the keys."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from kvcheck.configuration import Configuration
from kvcheck.failures import Exclusion
from kvcheck.findings import Finding
from kvoracle.properties import Category

FORMAT = 1


@dataclass
class Report:
    target: str
    device: str
    seed: int | None = None
    waste_fails: bool = False
    seconds: float = 0.0  # Of search: start-up and shrinking aside.
    settles: int = 0
    interrupted: bool = False
    findings: list[Finding] = field(default_factory=list)
    steps_by_configuration: dict[Configuration, int] = field(default_factory=dict)
    unchecked: dict[Configuration, set[str]] = field(default_factory=dict)
    left_out: dict[Configuration, set[Exclusion]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return sum(self.steps_by_configuration.values())

    @property
    def failed(self) -> bool:
        categories = {finding.failure.violation.category for finding in self.findings}
        return bool(categories if self.waste_fails else categories - {Category.WASTE})

    def sorted_findings(self) -> list[Finding]:
        """The most serious first, and among those the shortest."""
        order = list(Category)
        return sorted(
            self.findings,
            key=lambda f: (order.index(f.failure.violation.category), len(f.failure.trace.steps)),
        )

    def unchecked_operations(self) -> list[dict[str, Any]]:
        page_sizes = defaultdict(set)
        for configuration, operations in self.unchecked.items():
            for operation in operations:
                key = configuration.layer, configuration.variant, operation
                page_sizes[key].add(configuration.page_size)
        return [
            {"layer": layer, "variant": variant, "operation": name, "page_sizes": sorted(sizes)}
            for (layer, variant, name), sizes in sorted(page_sizes.items())
        ]

    def left_out_commands(self) -> list[dict[str, Any]]:
        page_sizes = defaultdict(set)
        for configuration, exclusions in self.left_out.items():
            for verb, situation in exclusions:
                key = configuration.variant, verb, tuple(sorted(situation))
                page_sizes[key].add(configuration.page_size)
        return [
            {"variant": variant, "command": verb, "situation": facts, "page_sizes": sorted(sizes)}
            for (variant, verb, facts), sizes in sorted(page_sizes.items())
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "target": self.target,
            "device": self.device,
            "seed": self.seed,
            "steps": self.steps,
            "seconds": round(self.seconds, 2),
            "findings": [finding_as_json(finding) for finding in self.sorted_findings()],
            "interrupted": self.interrupted,
            "settles": self.settles,
            "configurations": [
                {
                    "layer": configuration.layer,
                    "variant": configuration.variant,
                    "page_size": configuration.page_size,
                    "options": dict(configuration.options),
                    "breaks_contracts": configuration.breaks_contracts,
                    "steps": steps,
                }
                for configuration, steps in self.steps_by_configuration.items()
            ],
            "not_checked": self.unchecked_operations(),
            "left_out": self.left_out_commands(),
            "target_details": self.details,
        }


def finding_as_json(finding: Finding) -> dict[str, Any]:
    failure = finding.failure
    violation, setup = failure.violation, failure.trace.setup
    return {
        "property": violation.name,
        "category": violation.category,
        "operation": failure.operation,
        "layer": setup.layer,
        "variant": setup.geometry.variant,
        "page_size": setup.geometry.page_size,
        "steps": len(failure.trace.steps),
        "trace": finding.trace_path and str(finding.trace_path),
        "page_sizes": sorted(finding.page_sizes),
        "options": dict(setup.options),
        "situation": sorted(failure.situation),
        "message": violation.sentence,
        "differences": [row._asdict() for row in violation.differences],
    }
