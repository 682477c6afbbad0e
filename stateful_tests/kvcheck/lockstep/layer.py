"""What a layer supplies. Outside `layers/` and `targets/`, code knows it only through this."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvcheck.lockstep.choices import Choices
from kvcheck.lockstep.generator import Generator
from kvcheck.lockstep.hard_cases import HardCases
from kvcheck.lockstep.regression import TestPart
from kvcheck.lockstep.source_lines import place_of
from kvcheck.model.configuration import Configuration
from kvcheck.model.failure import (
    CodePath,
    Exclusion,
    Failure,
    Situation,
    Symptom,
    ends_sequence,
    names_lines,
)
from kvcheck.model.syntax import Syntax
from kvcheck.model.trace import Steps, Trace
from kvoracle import Feature, Geometry, Variant, Violation
from kvoracle.commands import Command
from kvoracle.properties import Category

if TYPE_CHECKING:
    from kvcheck.lockstep.machine import LockstepMachine
    from kvcheck.lockstep.step import Lockstep


class FailureRules:
    """What tells a layer's failures apart, and what is left out after one."""

    def failure(
        self,
        trace: Trace,
        violation: Violation,
        operation: str,
        situation: Situation,
        calls: tuple[str, ...] = (),
    ) -> Failure:
        symptom, places = self.symptom(violation, operation), self.places(violation)
        left_out = self.exclusion(trace.steps[-1], situation) if ends_sequence(violation) else None
        path = self.code_path(violation, CodePath.of(trace.setup))
        return Failure(
            trace, violation, operation, situation, symptom, path, left_out, places, calls
        )

    def symptom(self, violation: Violation, operation: str) -> Symptom:
        return Symptom(violation.name, operation, frozenset(self.places(violation)))

    def places(self, violation: Violation) -> dict[str, str]:
        """See `Failure.place_of`."""
        subjects = (row.subject for row in violation.differences)
        if names_lines(violation):
            return {subject.text: place_of(subject) for subject in subjects}
        return {f"{s.pool} pool": f"{s.pool} pool" for s in subjects if s.page is not None}

    def code_path(self, violation: Violation, path: CodePath) -> CodePath:
        """Waste comes from a policy, which is the same in every variant and at every page size."""
        return CodePath(path.layer) if violation.category is Category.WASTE else path

    def exclusion(self, command: Command, situation: Situation) -> Exclusion | None:
        return Exclusion(command.verb, situation)

    def group_of_wait(self, function: str) -> str:
        """A key for the function that waited. One call's waits with equal keys are one failure."""
        return ""


@dataclass(frozen=True, kw_only=True)
class Layer:
    name: str
    syntax: Syntax
    lockstep: "type[Lockstep]"
    rules: FailureRules = field(default_factory=FailureRules)
    played: str = "direct calls"  # What kvcheck plays, and so what has caused a finding.
    has_window: bool = False
    # The engine's choices decide which traces meet a fault, so a correct change can move one.
    has_policy: bool = False
    # The command that only lets the engine run. The reducer counts a run of them as one step.
    iteration: Command | None = None
    step_cost: int = 1  # In steps of the quickest layer.
    start_up_steps: int = 0  # Building an engine takes as long as so many of its own steps.
    check_size: Callable[[Command], None] = lambda command: None  # Raises ValueError, for a trace.

    # Generation.
    draw_geometry: Callable[[Configuration, Choices], Geometry]
    generator: Callable[[Any], Generator]  # Takes this layer's oracle.
    machine: "Callable[[Configuration], type[LockstepMachine]]"
    hard_cases: HardCases
    # How the steps are shared out. A hybrid has more to get wrong, and the all-SWA variant has only
    # one page size to show it at.
    weights: Mapping[Variant, int] = field(
        default_factory=lambda: {Variant.HYBRID: 4, Variant.SINGLE: 1, Variant.PURE_SWA: 3}
    )
    length_factor: int = 1  # Its sequences and tasks are so many times as long.
    longest_sequence: int = 1 << 17  # Of a soak. It is kept whole, so this bounds the memory.
    has_light_steps: bool = False  # See `Lockstep.light_steps`.
    lookahead: int = 1  # Proposals drawn for each seeded step, in search of a new hard case.
    scope: Any = None  # For `explore`: a subclass of `Scope`, which takes this layer's oracle.

    # The layer counts as exercised once an allocation and a release have succeeded.
    allocations: tuple[type[Command], ...]
    releases: tuple[type[Command], ...]

    # For the reducer: other commands, and other sequences, that may do the same more plainly.
    simpler_commands: Callable[[Command], Iterable[Command]] = lambda command: ()
    simpler_sequences: Callable[[Steps], Iterable[Steps]] = lambda steps: ()
    # For a baseline: how large a command is, where a fault may depend on that.
    size_class: Callable[[Command, Geometry], int] = lambda command, geometry: 0

    # A user's adapter: its class in `kvcheck.protocol`, the features that it may declare with the
    # method that each needs, and what turns it into this layer's engine.
    protocol: type | None = None
    protocol_features: Mapping[Feature, str | None] = field(default_factory=dict)
    adapt: Callable[[Any, frozenset[str], Geometry, int], Any] | None = None

    # For `kvcheck export`: takes a lockstep on a sound engine, the steps, and the property to show.
    # Gives the body of a script, and the source of each helper that it may call.
    write_script: Callable[[Any, Steps, str], tuple[str, Mapping[str, str]]] | None = None
    # Or, given a trace and that property: a test, to which the engine adds its own part.
    write_test: Callable[[Trace, str], TestPart] | None = None

    def replay_cost(self, step_count: int) -> int:
        return self.step_cost * (self.start_up_steps + step_count)
