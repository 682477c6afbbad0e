"""For the reducer: commands of another kind that may set the same scene more plainly."""

from collections.abc import Iterator
from dataclasses import replace

from kvoracle.cache import commands as c
from kvoracle.commands import Command, Growth


def plainer_commands(command: Command) -> list[Command]:
    plainer: list[Command] = []
    if isinstance(command, c.AdmitShielded):
        plainer.append(c.Admit(command.request, command.prompt))
    if isinstance(command, c.Admit):
        length = len(c.spell(command.prompt))
        plainer.append(type(command)(command.request, (c.Tokens(0, length),)))
    if isinstance(command, c.Retract):
        plainer.append(c.Abort(command.request))
    if isinstance(command, c.Preallocate):
        plainer.append(c.Prefill((Growth(command.request, 999),)))
    return plainer


def plainer_sequences(steps: tuple[Command, ...]) -> Iterator[tuple[Command, ...]]:
    """Move a request's first decoded tokens into its prompt, the most first."""
    for admit in (step for step in steps if isinstance(step, c.Admit)):
        name = admit.request
        decodes = [i for i, step in enumerate(steps[:-1]) if _decodes_alone(step, name)]
        for count in range(len(decodes), 0, -1):
            longer = replace(admit, prompt=c.stretches(c.spell(admit.prompt) + bytes(count)))
            yield tuple(
                longer if step is admit else _with_longer_chunks(step, name, count)
                for index, step in enumerate(steps)
                if index not in decodes[:count]
            )


def _decodes_alone(step: Command, name: str) -> bool:
    return isinstance(step, c.Decode) and c.requests_of(step) == [name]


def _with_longer_chunks(step: Command, name: str, count: int) -> Command:
    if not isinstance(step, c.Prefill):
        return step
    return c.Prefill(tuple(Growth(n, tokens + count * (n == name)) for n, tokens in step.batch))
