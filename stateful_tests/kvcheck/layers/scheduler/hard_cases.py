"""The scheduler layer's hard cases. Those of an iteration are known only once it has run."""

from collections.abc import Iterator

from kvcheck.lockstep.hard_cases import HardCases
from kvcheck.model.failure import Situation
from kvoracle import Feature
from kvoracle.commands import Command
from kvoracle.scheduler import commands as c
from kvoracle.scheduler.observed import Ending
from kvoracle.scheduler.oracle import QUIET_ITERATIONS
from kvoracle.scheduler.state import SchedulerState, Stage
from kvoracle.tokens import spell

ALL = HardCases()
_TRANSFER, _SPECULATION = Feature.TRANSFER, Feature.SPECULATION
_NEEDS = dict.fromkeys((Stage.LOADING, Stage.LOADED, Ending.FAILED), _TRANSFER)
_ABORT = {
    stage: ALL.define(f"abort of a request that is {stage}", c.Abort, feature=_NEEDS.get(stage))
    for stage in Stage
}
_ABORT_IN_FLIGHT = ALL.define("abort with a step in flight", c.Abort, feature=Feature.OVERLAP)
_PAUSE_MID_PROMPT = ALL.define("pause with a request mid-prompt", c.Pause)
_PAUSE_IN_FLIGHT = ALL.define("pause with a step in flight", c.Pause, feature=Feature.OVERLAP)
_FLUSH_PAUSED = ALL.define("flush that leaves requests open", c.Pause, c.Flush)
_MIXED = ALL.define("prefill and decode in one step", c.Submit)
_CHUNK = ALL.define("prompt in several chunks", c.Submit)
_HIT = ALL.define("prompt that starts from the cache", c.Submit)
_HIT_ON_ANSWER = ALL.define("prompt that starts from a cached answer", c.Follow)
_RETRACTION = ALL.define("retraction for lack of room or by priority", c.Submit)
_RETRACTION_IN_FLIGHT = ALL.define("retraction under overlap", c.Submit, feature=Feature.OVERLAP)
_READMISSION = ALL.define("retracted request runs again", c.Submit)
_PAST_THE_END = ALL.define("request ends with a step in flight", c.Submit, feature=Feature.OVERLAP)
_ENDED = {end: ALL.define(f"request {end}", c.Submit, feature=_NEEDS.get(end)) for end in Ending}
_HIT_ON_STATE = ALL.define("prompt that starts from a state", c.Follow, feature=Feature.MAMBA)
_DRAFTS_ACCEPTED = ALL.define("drafts accepted", c.Submit, feature=_SPECULATION)
_DRAFTS_REJECTED = ALL.define("drafts rejected", c.Submit, feature=_SPECULATION)
_LOAD_PAST_A_HIT = ALL.define("load that goes on from the cache", c.Submit, feature=_TRANSFER)
_LANDS_OUT_OF_ORDER = ALL.define("load that overtakes another", c.Land, feature=_TRANSFER)
_RUN_AFTER_FAILURE = ALL.define("request runs after its load failed", c.Land, feature=_TRANSFER)
_STREAMING = Feature.STREAMING
_LATER_TURN = ALL.define("turn that goes on from its session's KV", c.Turn, feature=_STREAMING)
_TURN_RETRACTED = ALL.define("retraction of a turn", c.Turn, c.Pause, feature=_STREAMING)
_CLOSE_IN_A_TURN = ALL.define("close of a session in mid-turn", c.Close, feature=_STREAMING)
_FROM_THE_HOST = ALL.define("copy from the host", c.Follow, c.CatchUp, feature=Feature.HOST)
_ABORT_COPYING = ALL.define("abort during a copy", c.Abort, feature=Feature.HOST)
_REST = ALL.define("engine at rest", c.Step)


def situation(state: SchedulerState) -> Situation:
    """It only gives variety to a baseline's passing traces. Failures go by their causes."""
    return frozenset(request.stage for request in state.open.values())


def of_command(state: SchedulerState, command: Command) -> Iterator[str]:
    if isinstance(command, c.Abort):
        stage = state.requests[command.request].stage
        yield _ABORT[stage]
        if state.is_copying and state.geometry.host_pages:
            yield _ABORT_COPYING
        if state.steps_in_flight and stage in (Stage.MID_PROMPT, Stage.DECODING):
            yield _ABORT_IN_FLIGHT
    elif isinstance(command, c.Pause):
        if any(request.stage is Stage.MID_PROMPT for request in state.open.values()):
            yield _PAUSE_MID_PROMPT
        if state.steps_in_flight:
            yield _PAUSE_IN_FLIGHT
    elif isinstance(command, c.Close) and state.sessions[command.session].turn:
        yield _CLOSE_IN_A_TURN
    elif isinstance(command, c.Land) and command.request != state.awaited[0]:
        yield _LANDS_OUT_OF_ORDER


def of_iteration(state: SchedulerState) -> Iterator[str]:
    iteration = state.iteration
    stages = {stage for *_, stage in iteration.rows}
    if Stage.DECODING in stages and not stages <= {Stage.DECODING, Stage.ENDED}:
        yield _MIXED
    if Stage.MID_PROMPT in stages:
        yield _CHUNK
    if Stage.RETRACTED in stages:
        yield _READMISSION
    for name, start, _, stage in iteration.rows:
        if stage is Stage.WAITING and start:
            options = state.requests[name].options
            earlier = state.requests[options.earlier] if isinstance(options, c.Follow) else None
            yield _HIT_ON_ANSWER if earlier and start > len(earlier.prompt) else _HIT
            yield from (
                [_LATER_TURN]
                if isinstance(options, c.Turn) and start > len(spell(options.prompt))
                else []
            )
            yield from [_HIT_ON_STATE] if state.recurrent else []
        elif stage is Stage.LOADED and state.requests[name].load_has_failed:
            yield _RUN_AFTER_FAILURE
    for accepted, drafts in iteration.drafts.values():
        yield from [_DRAFTS_ACCEPTED] if accepted else []
        yield from [_DRAFTS_REJECTED] if accepted < drafts else []
    if iteration.restored and state.geometry.host_pages:
        yield _FROM_THE_HOST
    if any(load.start for load in iteration.loads):
        yield _LOAD_PAST_A_HIT
    if iteration.retracted and not state.is_paused:
        yield _RETRACTION_IN_FLIGHT if state.geometry.overlap else _RETRACTION
    if any(isinstance(state.requests[name].options, c.Turn) for name in iteration.retracted):
        yield _TURN_RETRACTED
    for name, ending in iteration.ended:
        yield _ENDED[ending]
        if state.steps_in_flight and any(name == row[0] for row in iteration.rows):
            yield _PAST_THE_END
    if iteration.has_flushed and state.open:
        yield _FLUSH_PAUSED
    if state.quiet_iterations == QUIET_ITERATIONS:
        yield _REST
