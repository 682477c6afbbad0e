"""For the reducer: commands of another kind that may set the same scene more plainly."""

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
