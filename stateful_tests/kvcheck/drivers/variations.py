"""Traces near a given one: the same story with other sizes and other timing."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

from kvcheck.layers import layer_named
from kvcheck.model.trace import Trace
from kvoracle.commands import Command
from kvoracle.tokens import Tokens

_MOST_EDITS = 3
_SIZES = ("pages", "swa_pages", "window")


def variations(trace: Trace, random: Random) -> Iterator[Trace]:
    """Endless. Replay them loosely, as some of their steps are not legal."""
    while True:
        varied = trace
        for _ in range(random.randint(1, _MOST_EDITS)):
            varied = random.choice((_resized, _with_other_numbers, _retimed))(varied, random)
        yield varied


def _resized(trace: Trace, random: Random) -> Trace:
    geometry = trace.setup.geometry
    name = random.choice([name for name in _SIZES if getattr(geometry, name)])
    unit = geometry.page_size if name == "window" else 1
    size: Any = max(1, _near(getattr(geometry, name), unit, random))
    with suppress(ValueError):
        geometry = replace(geometry, **{name: size})
    return replace(trace, setup=replace(trace.setup, geometry=geometry))


def _with_other_numbers(trace: Trace, random: Random) -> Trace:
    page_size, steps = trace.setup.geometry.page_size, list(trace.steps)

    def varied(value: Any) -> Any:
        if isinstance(value, Tokens):
            return value._replace(times=varied(value.times))
        if isinstance(value, tuple):
            items = list(map(varied, value))
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        is_count = type(value) is int and value > 0
        return max(1, _near(value, page_size, random)) if is_count else value

    if having_fields := [index for index, step in enumerate(steps) if vars(step)]:
        step = steps[index := random.choice(having_fields)]
        name = random.choice(list(vars(step)))
        steps[index] = replace(step, **{name: varied(getattr(step, name))})
    return replace(trace, steps=tuple(steps))


def _retimed(trace: Trace, random: Random) -> Trace:
    """One step less, or one more: an iteration, or in a layer that has none a step again."""
    steps, index = list[Command](trace.steps), random.randrange(len(trace.steps))
    if len(steps) > 1 and random.random() < 1 / 3:
        del steps[index]
    else:
        steps.insert(index, layer_named(trace.setup.layer).iteration or steps[index])
    return replace(trace, steps=tuple(steps))


def _near(number: int, unit: int, random: Random) -> int:
    return number + random.choice((-1, 1)) * random.choice((1, 1, 2, unit, unit, 2 * unit))
