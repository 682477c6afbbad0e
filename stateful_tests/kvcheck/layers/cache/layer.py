"""The cache layer's parts, as the rest of kvcheck finds them."""

from kvcheck import protocol
from kvcheck.layers.allocator.syntax import GROWTH
from kvcheck.layers.cache import hard_cases, regression, simplify
from kvcheck.layers.cache.adapted import AdaptedCache
from kvcheck.layers.cache.generator import CacheGenerator, draw_geometry
from kvcheck.layers.cache.lockstep import CacheLockstep
from kvcheck.layers.cache.machine import CacheMachine
from kvcheck.layers.cache.scope import CacheScope
from kvcheck.lockstep.layer import FailureRules, Layer
from kvcheck.model.failure import CodePath, Symptom, ends_sequence, names_lines
from kvcheck.model.syntax import Syntax, Word
from kvoracle import Feature, Violation
from kvoracle.cache import commands as c
from kvoracle.commands import Growth
from kvoracle.properties import Category
from kvoracle.tokens import Tokens

TOKENS = Word("{}*{}", "a token and its count such as 0*8")
_WORDS: dict[type, Word] = {
    Growth: GROWTH,
    Tokens: TOKENS,
    c.NextToken: Word("{}:{}", "a request and its next token such as a:0"),
}


class _Rules(FailureRules):
    """A cache's command runs through many functions, and many commands run through the same one.

    So a wait or an illegal free is known by its own line, whichever command reached it.
    """

    def symptom(self, violation: Violation, operation: str) -> Symptom:
        by_line_alone = names_lines(violation) and not ends_sequence(violation)
        return super().symptom(violation, "" if by_line_alone else operation)

    def code_path(self, violation: Violation, path: CodePath) -> CodePath:
        is_wait = violation.category is Category.SYNC
        return CodePath(path.layer) if is_wait else super().code_path(violation, path)

    def group_of_wait(self, function: str) -> str:
        return function


LAYER = Layer(
    name="cache",
    syntax=Syntax(c.CACHE_COMMANDS, _WORDS),
    lockstep=CacheLockstep,
    rules=_Rules(),
    has_window=True,
    has_policy=True,
    draw_geometry=draw_geometry,
    generator=CacheGenerator,
    machine=lambda configuration: CacheMachine,
    hard_cases=hard_cases.ALL,
    has_light_steps=True,
    lookahead=3,
    scope=CacheScope,
    allocations=(c.Prefill,),
    releases=(c.Ending,),
    simpler_commands=simplify.simpler_commands,
    simpler_sequences=simplify.simpler_sequences,
    protocol=protocol.Cache,
    protocol_features={
        Feature.BIGRAM: None,
        Feature.OVERLAP: "retire",
        Feature.STREAMING: "resume",
    },
    adapt=AdaptedCache,
    write_test=regression.write_test,
)
