"""The scheduler layer's parts, as the rest of kvcheck finds them."""

from dataclasses import replace

from kvcheck.layers.cache.layer import TOKENS
from kvcheck.layers.scheduler import hard_cases, regression, simplify
from kvcheck.layers.scheduler.adapted import AdaptedScheduler
from kvcheck.layers.scheduler.generator import SchedulerGenerator
from kvcheck.layers.scheduler.lockstep import SchedulerLockstep
from kvcheck.layers.scheduler.machine import SchedulerMachine
from kvcheck.layers.scheduler.pools import draw_geometry
from kvcheck.lockstep.layer import FailureRules, Layer
from kvcheck.model.failure import CodePath, Exclusion, Failure, Situation, Symptom, names_lines
from kvcheck.model.syntax import Syntax
from kvcheck.model.trace import Trace
from kvcheck.protocol import Scheduler
from kvoracle import Feature, Variant, Violation
from kvoracle.commands import Command
from kvoracle.scheduler import commands as c
from kvoracle.tokens import Tokens


class _Rules(FailureRules):
    """Nearly every failure shows in `step`, which can never be left out. So they go by cause.

    That is the line that raised, waited or freed, or else the function that last had the page, or
    the state of the request that stalled. It is one finding in all variants and page sizes.
    """

    def failure(
        self,
        trace: Trace,
        violation: Violation,
        operation: str,
        situation: Situation,
        calls: tuple[str, ...] = (),
    ) -> Failure:
        failure = super().failure(trace, violation, operation, frozenset(), calls)
        return replace(failure, cause=violation.differences[0].subject.cause or "")

    def symptom(self, violation: Violation, operation: str) -> Symptom:
        return super().symptom(violation, "")

    def places(self, violation: Violation) -> dict[str, str]:
        if names_lines(violation):
            return super().places(violation)
        cause = violation.differences[0].subject.cause
        return {cause: cause} if cause else {}

    def code_path(self, violation: Violation, path: CodePath) -> CodePath:
        return CodePath(path.layer)

    def exclusion(self, command: Command, situation: Situation) -> Exclusion | None:
        return None

    def group_of_wait(self, function: str) -> str:
        return function


LAYER = Layer(
    name="scheduler",
    syntax=Syntax(c.SCHEDULER_COMMANDS, {Tokens: TOKENS}),
    lockstep=SchedulerLockstep,
    rules=_Rules(),
    played="a client",
    has_window=True,
    has_policy=True,
    iteration=c.Step(),
    step_cost=3,
    start_up_steps=12,
    length_factor=2,
    longest_sequence=4096,  # A longer one would take minutes to shrink.
    weights={Variant.HYBRID: 5, Variant.SINGLE: 3, Variant.PURE_SWA: 3},
    draw_geometry=draw_geometry,
    generator=SchedulerGenerator,
    machine=lambda configuration: SchedulerMachine,
    hard_cases=hard_cases.ALL,
    allocations=(c.Submit,),
    releases=(c.Step,),
    simpler_commands=simplify.simpler_commands,
    simpler_sequences=simplify.simpler_sequences,
    protocol=Scheduler,
    protocol_features={
        **dict.fromkeys((Feature.OVERLAP, Feature.PRIORITY, Feature.MAMBA, Feature.SPECULATION)),
        Feature.HOST: "catch_up",
        Feature.TRANSFER: "land",
        Feature.STREAMING: "close",
    },
    adapt=AdaptedScheduler,
    write_test=regression.write_test,
)
