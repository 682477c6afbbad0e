"""When a failure on the base is the same as one on the target."""

from kvcheck.layers import layer_named
from kvcheck.model.failure import Failure
from kvcheck.search.base.process import BaseProcess
from kvcheck.search.baseline.entries import places_of


def places_on_the_base(base: BaseProcess, failure: Failure) -> set[str | None]:
    """Those at which the base fails that very trace in the same way."""
    # Without a loop of the engine's own, what follows an illegal step is another story.
    has_loop = layer_named(failure.trace.setup.layer).iteration is not None
    [there] = base.replay([failure.trace], loosely=has_loop)
    return {place for seen in there if _is_alike(seen, failure) for place in places_of(seen)}


def _is_alike(one: Failure, other: Failure) -> bool:
    """Of two failures of one trace. An engine's own loop may get there in more steps or fewer."""
    if layer_named(one.trace.setup.layer).iteration:
        return one.symptom[:2] == other.symptom[:2]
    same_step = len(one.trace.steps) == len(other.trace.steps)
    return one.symptom[:2] == other.symptom[:2] and (same_step or not one.ends_sequence)


def has_same_cause(one: Failure, other: Failure) -> bool:
    in_its_situation = not other.ends_sequence or one.situation >= other.situation
    return one.symptom[:2] == other.symptom[:2] and one.places >= other.places and in_its_situation
