"""A client's commands, and the parts of one iteration in the order in which they happen.

`begin`, then what the engine's worker and its outputs do, then `end`. The methods that judge yield
what lets the sequence go on, and raise the rest.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvoracle import Illegal, Violation, properties, subjects
from kvoracle.commands import Command
from kvoracle.scheduler import commands as c
from kvoracle.scheduler import drafting, forward, loads, outputs, pages, progress, recurrence
from kvoracle.scheduler.groups import Pool
from kvoracle.scheduler.observed import Cached, Drafting, Ending, Load, Output, Row, Slots, Snapshot
from kvoracle.scheduler.state import (
    MOST_IN_FLIGHT,
    Iteration,
    Request,
    SchedulerState,
    Session,
    Stage,
)
from kvoracle.scheduler.text import Text
from kvoracle.tokens import spell

QUIET_ITERATIONS = 2  # Before the engine is at rest, as it may put its last frees off for one.
_CONTEXT_SPARE = 8  # Of a row, where the engine names no context.

ReadCache = Callable[[], Mapping[Pool, Cached]]


class SchedulerOracle(SchedulerState):
    def check(self, command: Command) -> None:
        """Raise `Illegal` unless a client may give this command now."""
        if isinstance(command, c.Asking):
            self._check_request(command)
        elif isinstance(command, c.Abort):
            self._known(command.request)
        elif isinstance(command, c.Close):
            if not (command.session in self.sessions and self.sessions[command.session].is_open):
                raise Illegal(f"there is no open session {command.session}")
        elif isinstance(command, c.Resume) and not self.is_paused:
            raise Illegal("the engine is not paused")
        elif isinstance(command, c.Land) and command.request not in self.awaited:
            raise Illegal(f"no load of {command.request} is on its way")

    def send(self, command: Command) -> None:
        """Take any legal command but `step`."""
        self.unread.append(command)
        if isinstance(command, c.Asking):
            name = command.request
            self.open[name] = self.requests[name] = Request(name, self.prompt_of(command), command)
            self.has_had_requests = True
            if isinstance(command, c.Turn):
                self.sessions.setdefault(command.session, Session()).turn = self.open[name]
        elif isinstance(command, c.Close):
            self.sessions[command.session].is_open = False
            self.empty_iterations = self.quiet_iterations = 0
        elif isinstance(command, c.Abort | c.AbortAll):
            for request in self.open.values():
                if isinstance(command, c.AbortAll) or command.request == request.name:
                    request.may_start_over &= request.is_aborted
                    request.aborted_when = request.aborted_when or request.stage
                    self.idle_iterations, self.stalled = 0, None
        elif isinstance(command, c.Land):
            self.awaited.remove(command.request)
        elif isinstance(command, c.Pause | c.Resume):
            self.is_paused = isinstance(command, c.Pause)
            if command == c.Pause(c.PauseMode.RETRACT):
                self.repeated_tokens = 0
                for request in self.open.values():
                    request.may_start_over = True

    def prompt_of(self, command: c.Asking) -> bytes:
        if isinstance(command, c.Submit):
            return spell(command.prompt)
        return self._context_of(command) + spell(command.prompt)

    def _context_of(self, command: c.Follow | c.Turn) -> bytes:
        if isinstance(command, c.Turn):
            return self.sessions.get(command.session, Session()).history
        earlier = self._known(command.earlier)
        return earlier.prompt + earlier.answer

    def begin(self) -> None:
        holds_kv = any(request.computed for request in self.open.values())
        self.iteration, self.unread = Iteration(began_busy=holds_kv or self.steps_in_flight > 0), []

    def forward(self, rows: Sequence[Row], sampled: list[list[int]]) -> Iterator[Violation]:
        """Runs the model. For each row, `sampled` gets its accepted drafts and one more token."""
        requests = [self._named_by_engine(row.request) for row in rows]
        for row, request in zip(rows, requests, strict=True):
            self._advance(request, row)
            forward.judge_shape(self, row)
            text = self._text_of(row)
            request.has_other_tokens |= text is not request.text
            request.text = text
            accepted = forward.judge_tokens(row, request.text)
            if row.drafts:
                self.iteration.drafts[row.request] = accepted, row.drafts
                request.computed += accepted
                request.furthest = max(request.furthest, request.computed)
        self.forward_count += 1
        self.is_flushed = False
        forward.attend(self, rows, requests)
        if self.recurrent:
            recurrence.recur(self, rows, requests)
        if self.geometry.transfer:
            loads.note_rows(self, rows)
        for row, request in zip(rows, requests, strict=True):
            accepted_drafts = request.text.tokens(row.stop - row.drafts, request.computed)
            sampled.append([*accepted_drafts, request.text.sample(request.computed)])
            yield from progress.judge_late_row(request)

    def restore(self, pool: Pool, slots: Sequence[int], contents: NDArray[np.int64]) -> None:
        self.iteration.restored += len(slots)
        self.memory.restore(pool, slots, contents)

    def reread(self, row: Row, tables: Slots) -> None:
        forward.judge_tables_kept(self, row, tables)

    def accepted(self, rows: Sequence[Row]) -> list[int]:
        """How many of each row's drafts `forward` is going to accept."""
        return [forward.judge_tokens(row, self._text_of(row)) for row in rows]

    def _text_of(self, row: Row) -> Text:
        request = self._named_by_engine(row.request)
        if row.is_ending or request.is_aborted or request.ending is not None:
            return request.text.continued(row.start, row.tokens[: len(row.tokens) - row.drafts])
        return request.text

    def draft(self, passes: Sequence[Drafting]) -> list[list[int]]:
        """Runs the drafter on rows of the latest forward step, and gives the drafts of each."""
        requests = [self._named_by_engine(each.request) for each in passes]
        drafting.run_draft_layers(self, passes, requests)
        if self.geometry.transfer:
            loads.note_drafting(self, passes)
        return list(map(drafting.drafts_for, requests, (each.drafts for each in passes)))

    def load(self, load: Load, steps_in_flight: int) -> None:
        request = self._named_by_engine(load.request)
        if request.stage in (Stage.MID_PROMPT, Stage.DECODING):
            self._retract(request)
        self.iteration.loads.append(load)
        loads.start(self, request, load, steps_in_flight)
        self.loads[load.request] = request.load = load
        self.is_flushed = False
        self.awaited.append(load.request)
        request.stage = Stage.LOADING if request.ending is None else request.stage

    def landed(self, name: str, stop: int) -> int:
        """Its load has ended, and has brought the positions up to `stop`. Gives the next token."""
        if name in self.awaited:  # Its sender has been told to give up.
            self.awaited.remove(name)
        request, load = self.requests[name], self.loads.pop(name)
        self.iteration.landed.append(name)
        loads.land(self, request, load, stop)
        request.load_has_failed |= stop < load.stop
        request.stage = Stage.LOADED if request.stage is Stage.LOADING else request.stage
        return request.text.sample(load.stop)

    def receive(self, output: Output) -> Iterator[Violation]:
        request = self._named_by_engine(output.request)
        if output.ending is not None:
            self.iteration.ended.append((request.name, output.ending))
        yield from outputs.judge_output(self, request, output)
        request.delivered += len(output.tokens)
        request.extras += output.extras
        self.iteration.has_progressed |= len(output.tokens) > 0 or output.ending is not None
        if output.ending is not None:
            request.stage, request.ending, request.late_rows = Stage.ENDED, output.ending, 0
            del self.open[request.name]
            if isinstance(request.options, c.Turn):
                (session := self.sessions[request.options.session]).turn = None
                if output.ending in (Ending.LENGTH, Ending.STOP):
                    session.history = request.prompt + request.answer[: request.delivered]

    def flushed(self) -> None:
        self.iteration.has_flushed = self.is_flushed = True
        self.has_had_requests = bool(self.open)
        self.memory.wipe()

    def inspect(self, snapshot: Snapshot) -> None:
        """In the middle of an iteration."""
        pages.judge_pages(self, snapshot)

    def end(self, snapshot: Snapshot, read_cache: ReadCache) -> Iterator[Violation]:
        iteration = self.iteration
        for name, request in self.open.items():
            if request.stage in (Stage.MID_PROMPT, Stage.DECODING) and name not in snapshot.running:
                self._retract(request)
        self.steps_in_flight = snapshot.steps_in_flight
        self.free_pages = {pool: len(free) for pool, free in snapshot.free.items()}
        pages.judge_pages(self, snapshot)

        self.is_copying = snapshot.is_copying
        only_copies = self.is_copying and not iteration.rows
        self.copying_iterations = self.copying_iterations + 1 if only_copies else 0
        may_wait = self.is_paused or bool(self.awaited)
        may_wait |= 0 < self.copying_iterations <= progress.COPYING_PATIENCE
        is_empty = not (self.open or iteration.rows or iteration.ended or may_wait)
        self.empty_iterations = self.empty_iterations + 1 if is_empty else 0
        # A result that is never taken excuses nothing for ever.
        is_busy = snapshot.steps_in_flight or snapshot.has_work
        is_quiet = self.empty_iterations > (progress.PATIENCE if is_busy else 0)
        self.quiet_iterations = self.quiet_iterations + 1 if is_quiet else 0
        is_at_rest = self.quiet_iterations >= QUIET_ITERATIONS
        if self.quiet_iterations == QUIET_ITERATIONS or (is_at_rest and iteration.has_flushed):
            self._judge_rest(snapshot, read_cache)

        if iteration.has_progressed:
            self.repeated_tokens, self.stalled = 0, None
        is_idle = not (iteration.rows or iteration.has_progressed or may_wait)
        self.idle_iterations = self.idle_iterations + 1 if is_idle and self.open else 0
        if self.open and self.stalled is None and (stall := progress.judge_progress(self)):
            self.stalled, self.repeated_tokens = progress.likely_head(self), 0
            yield stall

    def judge_after_crash(self, snapshot: Snapshot, read_cache: ReadCache) -> None:
        """An engine's own check at rest may raise first. The pages say more than its message."""
        if not (self.open or self.iteration.rows or self.iteration.began_busy or self.loads):
            self._judge_rest(snapshot, read_cache)

    def _judge_rest(self, snapshot: Snapshot, read_cache: ReadCache) -> None:
        if self.is_flushed or not self.has_open_sessions:
            pages.judge_rest(self, snapshot, read_cache())

    def _advance(self, request: Request, row: Row) -> None:
        starts_over = row.is_admitted or row.start < request.computed
        if request.stage in (Stage.MID_PROMPT, Stage.DECODING) and starts_over:
            self._retract(request)
        stop = row.stop - row.drafts
        self.iteration.rows.append((request.name, row.start, stop, request.stage))
        is_repeat = stop <= request.furthest
        self.repeated_tokens += stop - row.start if is_repeat else 0
        self.iteration.has_progressed |= not is_repeat
        samples = stop >= max(len(request.prompt), request.furthest)
        is_late = request.is_aborted and (samples or not request.may_start_over)
        request.late_rows += is_late or request.ending is not None
        request.computed, request.furthest = stop, max(request.furthest, stop)
        request.starts[self.forward_count] = row.start
        request.starts.pop(self.forward_count - MOST_IN_FLIGHT, None)
        if request.ending is None:
            request.stage = Stage.DECODING if samples else Stage.MID_PROMPT

    def _retract(self, request: Request) -> None:
        self.iteration.retracted.append(request.name)
        request.stage, request.computed, request.may_start_over = Stage.RETRACTED, 0, True
        request.starts.clear()
        request.state_pages.clear()

    def _check_request(self, command: c.Asking) -> None:
        if self.is_paused:
            raise Illegal("a server holds new requests back while it is paused")
        if command.request in self.requests:
            raise Illegal(f"there is already a request {command.request}")
        if any(token > 255 for token, _ in command.prompt):
            raise Illegal("a token is a number below 256")
        length = sum(times for _, times in command.prompt)
        if isinstance(command, c.Turn):
            session = self.sessions.get(command.session, Session())
            if not self.geometry.streaming:
                raise Illegal("a turn needs the streaming feature")
            if not session.is_open or session.turn is not None or not length:
                raise Illegal("a turn has new tokens, and its session is open and has no other")
        if not isinstance(command, c.Submit):
            length += len(self._context_of(command))
        if not length:
            raise Illegal("the prompt is empty")
        longest = self.terms.context or self.geometry.row_length - _CONTEXT_SPARE
        if length + command.new > longest:
            raise Illegal(f"a prompt and its answer may have at most {longest} tokens")
        if command.stop > command.new:
            raise Illegal("the stop token lies beyond the answer")
        if command.stop and command.eos is c.EndOfSequence.IGNORED:
            raise Illegal("a request that ignores the end of sequence has no stop token")
        geometry, terms = self.geometry, self.terms
        for is_asked, is_offered, complaint in (
            (command.priority, geometry.priority, "a priority needs the priority feature"),
            (command.remote, geometry.transfer, "remote KV needs the transfer feature"),
            (command.salt, terms.salts, "this engine takes no salt"),
            (command.extra is not c.Extra.NONE, terms.extras, "this engine gives no extras"),
            (not command.new, terms.empty_answers, "this engine gives at least one token"),
        ):
            if is_asked and not is_offered:
                raise Illegal(complaint)

    def _known(self, name: str) -> Request:
        if name not in self.requests:
            raise Illegal(f"there is no request {name}")
        return self.requests[name]

    def _named_by_engine(self, name: str) -> Request:
        if name not in self.requests:
            subject = replace(subjects.request(name), cause="unknown request")
            raise properties.OutputWrong([(subject, "nothing, as none was sent", "named")])
        return self.requests[name]
