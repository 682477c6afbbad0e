"""What clients do, and when: they send requests, abort them and pause, between iterations."""

from collections.abc import Iterator

from kvcheck.layers.scheduler.requests import RequestGenerator
from kvcheck.lockstep.choices import Choices
from kvcheck.lockstep.generator import Proposer
from kvoracle.commands import Command
from kvoracle.scheduler import commands as c
from kvoracle.scheduler.oracle import QUIET_ITERATIONS
from kvoracle.scheduler.state import Stage

_ARRIVALS = (c.Arrival.WHOLE, c.Arrival.WHOLE, c.Arrival.WHOLE, *c.Arrival)
_STORED = (*[c.Arrival.WHOLE] * 4, *[c.Arrival.HALF] * 3, c.Arrival.NOTHING)
_LULL_ODDS = 10
_PAUSE_MODES = (c.PauseMode.RETRACT, c.PauseMode.RETRACT, c.PauseMode.IN_PLACE)


class SchedulerGenerator(RequestGenerator):
    def proposers(self) -> list[Proposer]:
        return [
            Proposer(c.Step, 40, self._step, optional=False),
            Proposer(c.Submit, 12, self._submit, optional=False),
            Proposer(c.Follow, 4, self._follow),
            Proposer(c.Abort, 4, self._abort),
            Proposer(c.AbortAll, 1, lambda choices: c.AbortAll() if choices.one_in(3) else None),
            Proposer(c.Flush, 1, lambda choices: c.Flush()),
            Proposer(c.Pause, 2, self._pause),
            Proposer(c.Resume, 16, lambda choices: c.Resume(), optional=False),
            Proposer(c.Land, 12, self._land),
            Proposer(c.Turn, 16, self._turn, optional=False),
            Proposer(c.Close, 3, self._close),
            Proposer(c.CatchUp, 8, self._catch_up),
        ]

    def drain(self) -> Iterator[Command]:
        """Lets every load land and every request end, and aborts one that stalls. Then flushes."""
        state = self._state
        if state.is_paused:
            yield c.Resume()
        yield from self._to_rest()
        if sessions := [name for name, session in state.sessions.items() if session.is_open]:
            yield from map(c.Close, sessions)
            yield from self._to_rest()
        yield from (c.Flush(), c.Step())

    def _to_rest(self) -> Iterator[Command]:
        state = self._state
        while not self._is_at_rest():
            if state.stalled is not None:
                if state.stalled.is_aborted:
                    return
                yield c.Abort(state.stalled.name)
            yield from map(c.Land, list(state.awaited))
            yield c.Step()

    def _is_at_rest(self) -> bool:
        state = self._state
        return state.quiet_iterations >= QUIET_ITERATIONS and not state.unread

    def _step(self, choices: Choices) -> Command | None:
        """A client gives up on a request that has stalled, so that it hides nothing else."""
        state = self._state
        if state.geometry.transfer and not (state.terms.context or state.requests):
            self.crowds |= choices.one_in(3)  # A decode server admits warily, and seldom retracts.
        if (stalled := state.stalled) is not None and not stalled.is_aborted:
            return c.Abort(stalled.name)
        if state.awaited and not state.iteration.rows and choices.one_in(3):
            return self._land(choices)  # There is little to see while all wait for loads.
        if state.geometry.host_pages and not state.unread and (sent := self._for_the_host(choices)):
            return sent
        if self.crowds and not state.unread and (grower := self._grower(choices)):
            return grower
        if not state.unread and (timely := self._timely(choices)):
            return timely
        burst = [sent.request for sent in state.unread if isinstance(sent, c.Submit)]
        if burst and not self._is_crowded() and choices.below(16) >= self._burst_ends(burst):
            return self._twin(choices, burst[-1]) if choices.below(6) else self._submit(choices)
        return None if self._is_at_rest() else c.Step()

    def _for_the_host(self, choices: Choices) -> Command | None:
        """A flush leaves a prefix in the storage alone, and the next prompt fetches it.

        It takes an idle engine, so now and then the clients give up and wait for one.
        """
        state = self._state
        if state.is_copying:
            if self._awaits_a_flush:
                return c.CatchUp()
            is_due = choices.one_in(4 if state.iteration.rows else 2)
            return self._catch_up(choices) if is_due else None
        if not state.requests or state.is_paused:
            return None
        if state.open:
            if self._has_filled_the_host and state.iteration.rows:
                self._has_filled_the_host = False
                return self._return_to_an_ended(choices)
            if self._awaits_a_flush or not (state.iteration.rows and choices.one_in(_LULL_ODDS)):
                return None
            self._awaits_a_flush = True
            return c.AbortAll()
        is_due, self._awaits_a_flush = self._awaits_a_flush, False
        if state.is_flushed:
            if state.geometry.host_pages < state.geometry.pages and choices.below(3):
                self._has_filled_the_host = True
                return self._host_filler(choices)
            return self._return_to_an_ended(choices) if choices.below(4) else None
        return c.Flush() if is_due or choices.one_in(2) else None

    def _timely(self, choices: Choices) -> Command | None:
        """Some moments last for one iteration, so that a command at random would miss them."""
        state, size = self._state, self._state.geometry.page_size
        stages = [request.stage for request in state.open.values()]
        if Stage.WAITING in stages or not stages:
            return None
        if all(stage is Stage.WAITING for *_, stage in state.iteration.rows) and choices.one_in(6):
            return c.Flush()  # They have only just been admitted.
        if self._is_crowded() or not state.attention:
            return None
        if Stage.MID_PROMPT in stages and self._is_long(choices) and choices.below(3):
            return self._rival(choices)
        at_page_ends = [r for r in state.open.values() if r.computed and not r.computed % size]
        if size > 1 and len(at_page_ends) > 1 and choices.below(3):
            return self._filler(choices)  # It takes the pages that they need next.
        if not state.terms.context and set(stages) == {Stage.DECODING} and choices.one_in(4):
            if self._is_keyed_exactly() and choices.below(3):
                return self._revisit(choices)
            return self._latecomer(choices)
        return None

    def _burst_ends(self, burst: list[str]) -> int:
        """In 16ths. Requests often come in bursts, and a burst that has begun tends to go on.

        Most of all where each leaves most of its page empty, so that pages run out before tokens.
        """
        is_tiny = 2 * self._state.requests[burst[-1]].longest <= self._state.geometry.page_size
        if len(burst) == 1:
            return 8 if is_tiny else 12
        return 1 if is_tiny else 4

    def _abort(self, choices: Choices) -> Command | None:
        """It picks a stage first, as the short-lived ones matter most."""
        state = self._state
        if self._lets_it_run(choices):
            return None
        if state.requests and choices.one_in(10):
            return c.Abort(self._earlier(choices).name)
        if not (stages := list(dict.fromkeys(r.stage for r in state.open.values()))):
            return None
        stage = choices.one_of(stages)
        return c.Abort(choices.one_of([n for n, r in state.open.items() if r.stage is stage]))

    def _pause(self, choices: Choices) -> Command | None:
        return None if self._lets_it_run(choices) else c.Pause(choices.one_of(_PAUSE_MODES))

    def _lets_it_run(self, choices: Choices) -> bool:
        """Long requests would seldom get to their ends if they were interrupted as often."""
        return (self._is_prefill_heavy or self.crowds) and choices.below(3) > 0

    def _land(self, choices: Choices) -> Command | None:
        if not (awaited := self._state.awaited):
            return None
        return c.Land(choices.one_of(awaited), choices.one_of(_ARRIVALS))

    def _catch_up(self, choices: Choices) -> Command | None:
        is_due = self._state.is_copying and not self._state.unread
        return c.CatchUp(choices.one_of(_STORED)) if is_due else None

    def _close(self, choices: Choices) -> Command | None:
        """It picks the stage of the session's turn first."""
        sessions = self._state.sessions.items()
        stages = {name: each.turn and each.turn.stage for name, each in sessions if each.is_open}
        if not stages:
            return None
        stage = choices.one_of(list(dict.fromkeys(stages.values())))
        return c.Close(choices.one_of([name for name in stages if stages[name] is stage]))
