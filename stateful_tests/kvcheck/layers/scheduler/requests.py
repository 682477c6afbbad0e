"""Requests that crowd small pools, with prompts that share prefixes and repeat earlier answers."""

from dataclasses import replace
from itertools import islice
from typing import Any

from kvcheck.lockstep.choices import Choices
from kvcheck.lockstep.generator import Generator
from kvoracle.commands import Command
from kvoracle.scheduler import commands as c
from kvoracle.scheduler.groups import Pool
from kvoracle.scheduler.oracle import SchedulerOracle
from kvoracle.scheduler.state import Request, Stage
from kvoracle.tokens import Tokens, spell, stretches

_LONGEST_ANSWER = 32
_LONGEST_PROMPT = 1 << 14
_RECENT = 6  # Requests to which a later one may refer.
_PRIORITIES = (0, 1, 20, 40)  # An engine may preempt only across a wide gap.
_PROMPT_TOKENS = 4
_SESSION_LIMITS = (1, 2, 2, 4)


class RequestGenerator(Generator):
    def __init__(self, state: SchedulerOracle) -> None:
        self._state = state
        self._long_in_8: int | None = None  # How many requests are `_long`. Drawn on first use.
        self._most_open = state.geometry.row_count
        self._is_prefill_heavy = False  # Long prompts and short answers.
        self._awaits_a_flush = False  # No request is sent meanwhile.
        self._has_filled_the_host = False

    def _submit(self, choices: Choices) -> Command | None:
        if self._is_crowded():
            return None
        if self.crowds and choices.below(4):
            return self._grower(choices)
        if self._is_long(choices):
            is_running = any(request.computed for request in self._state.open.values())
            fills = is_running and self._state.attention and choices.one_in(3)
            return self._filler(choices) if fills else self._long(choices)
        if self._is_keyed_exactly() and choices.one_in(2):
            return self._revisit(choices)
        if self._state.open and choices.one_in(4):
            return self._twin(choices, choices.one_of(list(self._state.open)))
        if self._state.open and self._state.attention and choices.one_in(4):
            return self._filler(choices)
        length, shared, earlier = self._prompt_length(choices), b"", None
        if self._state.requests and choices.one_in(2):
            earlier = self._earlier(choices)
            given = earlier.prompt if isinstance(earlier.options, c.Submit) else b""
            length = len(given) or length if choices.one_in(4) else length
            shared = given[: choices.one_of((length, choices.between(0, length)))]
        prompt = shared + bytes([choices.below(_PROMPT_TOKENS)]) * (length - len(shared))
        return self._submission(stretches(prompt), self._options(choices, earlier))

    def _follow(self, choices: Choices, earlier: Request | None = None) -> Command | None:
        if self._is_crowded() or not self._state.requests:
            return None
        earlier, size = earlier or self._earlier(choices), self._state.geometry.page_size
        more = choices.one_of((1, 0, choices.between(1, size + 2)))
        length = len(earlier.prompt) + len(earlier.answer) + more
        if length > self._longest(self._state.pools[0]) - bool(self._state.terms.context):
            return None
        prompt = (Tokens(choices.below(_PROMPT_TOKENS), more),) if more else ()
        options = self._fitted(self._options(choices, earlier), length)
        return c.Follow(self._new_name(), earlier.name, prompt, **options)

    def _turn(self, choices: Choices) -> Command | None:
        state = self._state
        if self._is_crowded():
            return None
        sessions = {name: each for name, each in state.sessions.items() if each.is_open}
        idle = [name for name, each in sessions.items() if each.turn is None]
        if idle and choices.below(4):
            session, size = choices.one_of(idle), state.geometry.page_size
            length = choices.one_of((1, choices.between(1, size + 2), choices.between(1, 3 * size)))
            prompt: tuple[Tokens, ...] = (Tokens(choices.below(_PROMPT_TOKENS), length),)
        elif len(sessions) < choices.one_of(_SESSION_LIMITS):
            session = self._new_name()
            prompt = (Tokens(choices.below(_PROMPT_TOKENS), self._prompt_length(choices)),)
        else:
            return None
        return c.Turn(self._new_name(), session, prompt, **self._options(choices))

    def _revisit(self, choices: Choices) -> Command:
        """Some pages long. Most go on from all of an earlier prompt, or from a page's end in it."""
        state, size = self._state, self._state.geometry.page_size
        unit = max(size, 4)
        have_run = [r for r in islice(reversed(state.requests.values()), _RECENT * 2) if r.furthest]
        given = [r.prompt for r in have_run if isinstance(r.options, c.Submit)]
        if (
            have_run
            and choices.one_in(4)
            and (turn := self._follow(choices, choices.one_of(have_run)))
        ):
            return turn
        if not given or choices.one_in(3):
            most = min(6 * unit, min(map(self._longest, state.pools)) // 2)
            prompt = spell(self._unshared(choices.between(1, max(1, most))))
        else:
            earlier = max(choices.some_of(given, 2), key=len)
            cut = choices.one_of((len(earlier), choices.between(0, len(earlier) // size) * size))
            more = choices.one_of((1, choices.between(1, unit + 1)))
            prompt = earlier[:cut] + bytes([choices.below(_PROMPT_TOKENS)]) * more
        return self._submission(stretches(prompt), self._options(choices))

    def _return_to_an_ended(self, choices: Choices) -> Command:
        """It goes on from a prompt that was computed whole, so that a lower tier may have it."""
        latest = islice(reversed(self._state.requests.values()), 4 * _RECENT)
        ended = [r for r in latest if r.stage is Stage.ENDED and isinstance(r.options, c.Submit)]
        given = [request.prompt for request in ended if request.furthest >= len(request.prompt)]
        if not given or choices.one_in(4):
            return self._revisit(choices)
        more = bytes([choices.below(_PROMPT_TOKENS)])
        prompt = max(choices.some_of(given, 2), key=len) + more
        return self._submission(stretches(prompt), self._options(choices))

    def _long(self, choices: Choices) -> Command:
        """Some pages or a good part of the context. Most go on from a prompt that has run."""
        state = self._state
        size, context, earlier, shared = state.geometry.page_size, state.terms.context, None, b""
        if self._is_prefill_heavy and not state.open and choices.below(4):
            length = min(choices.between(context // 2, context), _LONGEST_PROMPT)
            return self._submission(self._unshared(max(1, length)), self._options(choices))
        if state.requests and choices.below(4):
            earlier = self._earlier(choices)
            given = earlier.prompt if isinstance(earlier.options, c.Submit) else b""
            whole_pages = choices.between(0, len(given) // size) * size
            cut = choices.one_of((len(given), whole_pages, choices.between(0, len(given))))
            shared = given[:cut]
        most = choices.one_of((context, context // 2, 4 * size))
        more = choices.between(1, max(1, min(most, _LONGEST_PROMPT)))
        if shared:
            more = choices.one_of((1, 0, 2, size, size + 1, more))
        elif choices.one_in(4):
            more = max(1, min(context - choices.between(1, size + 1), _LONGEST_PROMPT))
        prompt = shared + bytes([choices.below(_PROMPT_TOKENS)]) * more
        options = self._options(choices, earlier)
        if not self._is_prefill_heavy and choices.one_in(3):
            options["new"] = choices.between(size, 2 * size + 2)
        return self._submission(stretches(prompt), options)

    def _twin(self, choices: Choices, name: str) -> Command:
        """As large as an open one, with other tokens, so that both need pages at the same step."""
        other = self._state.open[name]
        options: dict[str, Any] = self._options(choices) | {"new": other.options.new, "stop": 0}
        return self._submission(self._unshared(len(other.prompt)), options)

    def _filler(self, choices: Choices) -> c.Submit:
        """About as large as the room that is left in one pool, with or without evicting."""
        state = self._state
        group = choices.one_of(state.attention)
        pool, size = group.pool, group.page_tokens
        room = state.tokens_in(pool, state.free_pages[pool])
        if choices.one_in(2):
            held = (r.computed - group.first_read(r.computed) for r in state.open.values())
            room = state.tokens_in(pool, pool.pages) - sum(-(-n // size) * size for n in held)
        short_by = choices.one_of((0, 1, 1, 2, 3)) * size + choices.below(6)
        length = max(1, min(room - short_by, _LONGEST_PROMPT))
        options: dict[str, Any] = self._options(choices) | (
            {"new": 1, "stop": 0} if choices.below(3) else {}
        )
        return self._submission(self._unshared(length), options)

    def _host_filler(self, choices: Choices) -> Command:
        """Its backup fills a small host tier, and stays locked while it decodes."""
        geometry = self._state.geometry
        most = max(1, min(map(self._longest, self._state.pools)) // 2)
        length = min(geometry.host_pages * geometry.page_size, most, _LONGEST_PROMPT)
        options = self._options(choices) | {"new": choices.between(8, 16), "stop": 0}
        return self._submission(self._unshared(length), options)

    def _grower(self, choices: Choices) -> Command | None:
        """A short prompt and a long answer, sent once all the others have been admitted."""
        state, size = self._state, self._state.geometry.page_size
        if self._is_crowded() or any(not request.computed for request in state.open.values()):
            return None
        room = min(map(self._longest, state.pools))
        new = choices.between(2, max(2, min(room // 3, _LONGEST_ANSWER // 2)))
        length = max(1, choices.between(1, 2) * size - choices.below(new))
        options = self._options(choices) | {"new": new + choices.below(new), "stop": 0}
        return self._submission(self._unshared(length), options)

    def _latecomer(self, choices: Choices) -> Command:
        """It just fits beside those that are still growing, or else only in their place."""
        command = self._filler(choices)
        if not self._state.geometry.priority or choices.one_in(4):
            return command
        [(token, length)], pool = command.prompt, choices.one_of(self._state.pools)
        if choices.one_in(2):
            length = max(1, self._longest(pool) - choices.below(2 * pool.page_size + 8))
        prompt = (Tokens(token, min(length, _LONGEST_PROMPT)),)
        return replace(command, prompt=prompt, priority=self._above_all() + _PRIORITIES[2])

    def _rival(self, choices: Choices) -> Command:
        """Its prompt ends as it and the chunks of another have filled the pool between them.

        Both then need a page in the same step, so the engine has to choose a victim in mid-pass.
        """
        state, options = self._state, self._options(choices)
        pool, size = state.attention[0].pool, state.attention[0].page_tokens
        length = choices.between(1, 2 * size)
        for name, start, stop, _ in state.iteration.rows[:1]:
            chunk, prompt = stop - start, len(state.requests[name].prompt)
            for steps, end in enumerate(range(stop + 2 * chunk, prompt + chunk, chunk), 1):
                room = state.tokens_in(pool, pool.pages) - -(-min(end, prompt) // size) * size
                if 0 < room <= steps * chunk:
                    decoded = steps - -(-room // chunk)
                    length = max(1, room - decoded)
                    options |= {
                        "new": max(options["new"], decoded + choices.between(2, 3)),
                        "stop": 0,
                    }
                    break
        if state.geometry.priority and choices.below(6):
            options["priority"] = self._above_all()
        return self._submission(self._unshared(min(length, _LONGEST_PROMPT)), options)

    def _submission(self, prompt: tuple[Tokens, ...], options: dict[str, Any]) -> c.Submit:
        if context := self._state.terms.context:
            prompt = stretches(spell(prompt)[: context - 1])
        length = sum(times for _, times in prompt)
        return c.Submit(self._new_name(), prompt, **self._fitted(options, length))

    def _fitted(self, options: dict[str, Any], prompt_length: int) -> dict[str, Any]:
        """A request that is too long for the context is made to end exactly there."""
        if not (context := self._state.terms.context):
            return options
        new = min(options["new"], context - prompt_length)
        return options | {"new": new, "stop": min(options.get("stop", 0), new)}

    def _unshared(self, length: int) -> tuple[Tokens, ...]:
        return (Tokens(_PROMPT_TOKENS + len(self._state.requests) % 64, length),)

    def _prompt_length(self, choices: Choices) -> int:
        """Mostly short, so that many run at once. Often just short of a page's end."""
        state = self._state
        size, kind = state.geometry.page_size, choices.below(24)
        pool = choices.one_of(state.pools)
        room = min(self._longest(pool) // (state.geometry.row_count // 8), _LONGEST_PROMPT)
        if kind < 7:
            length = choices.between(1, 6)
        elif kind < 15:
            length = choices.between(1, 3) * size - choices.below(min(size, 6)) + choices.below(2)
        elif kind < 18:
            length = state.geometry.window + choices.between(1, 2 * size + 4)
        elif kind < 23:
            length = choices.between(1, max(1, room // choices.between(2, 3)))
        else:  # About a whole pool.
            length = self._longest(pool) + 1 - choices.below(2 * size + 8)
        return max(1, length)

    def _options(self, choices: Choices, earlier: Request | None = None) -> dict[str, Any]:
        """`earlier` is the request with which it shares a prefix."""
        geometry, terms, kind = self._state.geometry, self._state.terms, choices.below(16)
        if kind < (14 if self._is_prefill_heavy else 4):
            new = choices.between(1, 3)
        elif kind < 9:
            new = choices.between(2, 8)
        else:
            new = choices.between(6, _LONGEST_ANSWER) if kind < 15 else choices.one_of((1, 0, 2))
        options: dict[str, Any] = {"new": new if terms.empty_answers else max(1, new)}
        if new and choices.one_in(4):
            options["stop"] = choices.between(1, new)
        elif choices.one_in(5):
            options["eos"] = c.EndOfSequence.IGNORED
        if choices.one_in(4):
            options["output"] = c.Delivery.WHOLE
        if new and terms.extras and choices.one_in(10):
            options["extra"] = choices.one_of((c.Extra.LOGPROBS, c.Extra.HIDDEN_STATES))
        if geometry.priority:
            options["priority"] = choices.one_of(_PRIORITIES)
            if self._state.open and self._is_long(choices) and choices.below(3):  # Urgent.
                options["priority"] = self._above_all()
        if terms.salts:
            usual = earlier.options.salt if earlier else 0
            options["salt"] = choices.below(3) if choices.one_in(6) else usual
        if geometry.speculation:
            options["drafts"] = choices.one_of((c.Drafts.SOME, *c.Drafts))
        if geometry.transfer and choices.one_in(2):
            options["remote"] = choices.one_of((1, 2, 4, 64)) * geometry.page_size
        return options

    def _above_all(self) -> int:
        return 1 + max(request.options.priority for request in self._state.open.values())

    def _earlier(self, choices: Choices) -> Request:
        latest = list(islice(reversed(self._state.requests.values()), 2 * _RECENT))
        if self._is_long(choices):  # Then few are admitted at once, and most have not run yet.
            latest = [request for request in latest if request.furthest] or latest
        return choices.one_of(latest[:_RECENT])

    def _longest(self, pool: Pool) -> int:
        """About the longest request that could be served."""
        return self._state.terms.context or self._state.tokens_in(pool, pool.pages)

    def _is_crowded(self) -> bool:
        state = self._state
        # A victim finds its own pages again only if no newcomer has taken them.
        if self._is_prefill_heavy and any(r.stage is Stage.RETRACTED for r in state.open.values()):
            return True
        return state.is_paused or self._awaits_a_flush or len(state.open) >= self._most_open

    def _is_long(self, choices: Choices) -> bool:
        """An engine that has a context never refuses, so it can take many long requests at once."""
        if not self._state.terms.context:
            return False
        if self._long_in_8 is None:
            self._long_in_8 = choices.one_of((0, 3, 7, 7))
            self._is_prefill_heavy = (
                self._long_in_8 > 0 and choices.below(4) >= 3 - 2 * self._state.geometry.priority
            )
            # Behind a long queue, no request finds its prefix, nor any of a lower priority running.
            self._most_open = choices.one_of((self._most_open, 2, 3, 3, 4))
        return choices.below(8) >= 8 - self._long_in_8

    def _is_keyed_exactly(self) -> bool:
        """Where a prefix is of use only up to certain points, or only comes back from the host."""
        state = self._state
        is_so = state.recurrent or state.draft_layers or state.geometry.host_pages
        return bool(is_so) and not state.terms.context  # With one, `_long` does the same.
