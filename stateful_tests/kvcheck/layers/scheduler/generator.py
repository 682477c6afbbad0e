"""Clients that crowd small pools, with prompts that share prefixes and repeat earlier answers."""

from collections.abc import Iterator
from typing import Any

from kvcheck.lockstep.choices import Choices
from kvcheck.lockstep.generator import Generator, Proposer
from kvcheck.model.configuration import Configuration
from kvoracle import Feature, Geometry, Variant
from kvoracle.commands import Command
from kvoracle.scheduler import commands as c
from kvoracle.scheduler.groups import Pool
from kvoracle.scheduler.oracle import QUIET_ITERATIONS, SchedulerOracle
from kvoracle.scheduler.state import Request
from kvoracle.tokens import Tokens, spell, stretches

_SPARE_PAGES = (3, 4, 5, 6, 8, 12)
_SPARE_SLOTS = (8, 16, 24, 40, 64)
_SERVED_WINDOWS = (128, 512, 1023, 4096)
_LONGEST_ANSWER = 32
_LONGEST_PROMPT = 1 << 14
_RECENT = 6  # Requests to which a later one may refer.
_PRIORITIES = (0, 1, 20, 40)  # An engine may preempt only across a wide gap.
_PROMPT_TOKENS = 4


def draw_geometry(configuration: Configuration, choices: Choices) -> Geometry:
    """The pools hold a few requests, so that decoding runs out of room."""
    size, sizes = configuration.page_size, configuration.sizes
    window = swa_pages = 0
    if configuration.variant is not Variant.SINGLE:
        whole_pages = choices.between(1, 8) if size == 1 else choices.one_of((0, 1, 1, 2, 3))
        window = whole_pages * size + choices.one_of((choices.below(size), 0, size - 1)) or size
        window = sizes.window or (choices.one_of(_SERVED_WINDOWS) if sizes.is_large else window)
    window_pages = -(-window // size)
    spare = choices.one_of(_SPARE_PAGES) + choices.one_of(_SPARE_SLOTS) // size
    tight = window_pages + spare
    pages = sizes.pages or tight
    if configuration.variant is Variant.HYBRID:
        if not sizes.is_large and choices.one_in(2):  # The SWA pool alone is the tight one.
            pages, swa_pages = sizes.pages or tight * choices.between(2, 3), tight
        else:
            least = min(window_pages + 2, pages)
            barely = least + choices.below(3)  # One request can outgrow it.
            swa_pages = choices.one_of((pages, choices.between(least, pages), barely))
        swa_pages = sizes.swa_pages or min(swa_pages, pages)
    features = configuration.features
    if not configuration.forces_features:
        features = tuple(feature for feature in features if choices.one_in(2))
    if Feature.MAMBA in features and not sizes.pages:  # States take pages too.
        pages += choices.between(2, 14)
    flags = {feature.value: True for feature in features}
    return Geometry(configuration.variant, size, pages, swa_pages, window, **flags)


class SchedulerGenerator(Generator):
    def __init__(self, state: SchedulerOracle) -> None:
        self._state = state

    def proposers(self) -> list[Proposer]:
        return [
            Proposer(c.Step, 40, self._step, optional=False),
            Proposer(c.Submit, 12, self._submit, optional=False),
            Proposer(c.Follow, 4, self._follow),
            Proposer(c.Abort, 4, self._abort),
            Proposer(c.AbortAll, 1, lambda choices: c.AbortAll() if choices.one_in(3) else None),
            Proposer(c.Flush, 1, lambda choices: c.Flush()),
            Proposer(c.Pause, 2, lambda choices: c.Pause(choices.one_of(_PAUSE_MODES))),
            Proposer(c.Resume, 16, lambda choices: c.Resume(), optional=False),
            Proposer(c.Land, 12, self._land),
        ]

    def drain(self) -> Iterator[Command]:
        """Lets every load land and every request end, and aborts one that stalls. Then flushes."""
        state = self._state
        if state.is_paused:
            yield c.Resume()
        while not self._is_at_rest():
            if state.stalled is not None:
                if state.stalled.is_aborted:
                    return
                yield c.Abort(state.stalled.name)
            yield from map(c.Land, list(state.awaited))
            yield c.Step()
        yield from (c.Flush(), c.Step())

    def _is_at_rest(self) -> bool:
        state = self._state
        return state.quiet_iterations >= QUIET_ITERATIONS and not state.unread

    def _step(self, choices: Choices) -> Command | None:
        """A client gives up on a request that has stalled, so that it hides nothing else."""
        state = self._state
        if (stalled := state.stalled) is not None and not stalled.is_aborted:
            return c.Abort(stalled.name)
        if state.awaited and not state.iteration.rows and choices.one_in(3):
            return self._land(choices)  # There is little to see while all wait for loads.
        burst = [sent.request for sent in state.unread if isinstance(sent, c.Submit)]
        if burst and not self._is_crowded() and choices.below(16) >= self._burst_ends(burst):
            return self._twin(choices, burst[-1]) if choices.below(6) else self._submit(choices)
        return None if self._is_at_rest() else c.Step()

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
        if state.requests and choices.one_in(10):
            return c.Abort(self._earlier(choices).name)
        if not (stages := list(dict.fromkeys(r.stage for r in state.open.values()))):
            return None
        stage = choices.one_of(stages)
        return c.Abort(choices.one_of([n for n, r in state.open.items() if r.stage is stage]))

    def _land(self, choices: Choices) -> Command | None:
        if not (awaited := self._state.awaited):
            return None
        return c.Land(choices.one_of(awaited), choices.one_of(_ARRIVALS))

    def _submit(self, choices: Choices) -> Command | None:
        if self._is_crowded():
            return None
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

    def _twin(self, choices: Choices, name: str) -> Command:
        """As large as an open one, with other tokens, so that both need pages at the same step."""
        other = self._state.open[name]
        options: dict[str, Any] = self._options(choices) | {"new": other.options.new, "stop": 0}
        return self._submission(self._unshared(len(other.prompt)), options)

    def _filler(self, choices: Choices) -> Command:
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

    def _submission(self, prompt: tuple[Tokens, ...], options: dict[str, Any]) -> Command:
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

    def _longest(self, pool: Pool) -> int:
        """About the longest request that could be served."""
        return self._state.terms.context or self._state.tokens_in(pool, pool.pages)

    def _unshared(self, length: int) -> tuple[Tokens, ...]:
        return (Tokens(_PROMPT_TOKENS + len(self._state.requests) % 64, length),)

    def _follow(self, choices: Choices) -> Command | None:
        if self._is_crowded() or not self._state.requests:
            return None
        earlier, size = self._earlier(choices), self._state.geometry.page_size
        more = choices.one_of((1, 0, choices.between(1, size + 2)))
        length = len(earlier.prompt) + len(earlier.answer) + more
        if length > self._longest(self._state.pools[0]) - bool(self._state.terms.context):
            return None
        prompt = (Tokens(choices.below(_PROMPT_TOKENS), more),) if more else ()
        options = self._fitted(self._options(choices, earlier), length)
        return c.Follow(self._new_name(), earlier.name, prompt, **options)

    def _is_crowded(self) -> bool:
        return self._state.is_paused or len(self._state.open) >= self._state.geometry.row_count

    def _earlier(self, choices: Choices) -> Request:
        latest = reversed(self._state.requests.values())
        return choices.one_of([request for request, _ in zip(latest, range(_RECENT), strict=False)])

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
        if kind < 4:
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
        if terms.salts:
            usual = earlier.options.salt if earlier else 0
            options["salt"] = choices.below(3) if choices.one_in(6) else usual
        if geometry.speculation:
            options["drafts"] = choices.one_of((c.Drafts.SOME, *c.Drafts))
        if geometry.transfer and choices.one_in(2):
            options["remote"] = choices.one_of((1, 2, 4, 64)) * geometry.page_size
        return options


_ARRIVALS = (c.Arrival.WHOLE, c.Arrival.WHOLE, c.Arrival.WHOLE, *c.Arrival)
_PAUSE_MODES = (c.PauseMode.RETRACT, c.PauseMode.RETRACT, c.PauseMode.IN_PLACE)
