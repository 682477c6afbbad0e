"""What a cache tells its caller must agree with what it did."""

from kvoracle import properties
from kvoracle.cache import commands as c
from kvoracle.cache.prefixes import Table
from kvoracle.cache.snapshot import Answers
from kvoracle.cache.state import CacheState, SwaLock
from kvoracle.commands import Command
from kvoracle.geometry import Variant


def judge_answers(
    state: CacheState, command: Command, answers: Answers, written: dict[str, range], before: Table
) -> None:
    """`written` holds the positions that the command allocated, and `before` the earlier table."""
    requests = state.requests
    layout: list[tuple[str, object, object]] = []
    sizes: list[tuple[str, object, object]] = [
        ("free rows", state.geometry.row_count - len(requests), answers.free_rows)
    ]
    for name, left in (answers.prompt_left or {}).items():
        sizes.append((f"prompt left of {name}", requests[name].prompt_left, left))
    if isinstance(command, c.Admit | c.Readmit):
        sizes.append(("match foretold", requests[command.request].row.committed, answers.match))
    elif isinstance(command, c.Evict):
        sizes.append(("tokens freed", _freed(state, before), answers.freed))
    elif written and isinstance(command, c.Reserve | c.Preallocate):
        slots = [requests[name].row.slots[p] for name, span in written.items() for p in span]
        layout.append(("slots to write", slots, answers.slots))
        if isinstance(command, c.Preallocate):
            span, peerless = written[command.request], state.peerless(requests[command.request].row)
            starts = span.start, max(span.start, peerless.stop) if peerless else span.start
            layout.append(("first position, and first with a peer", starts, answers.starts))
    for violation, rows in ((properties.AllocLayout, layout), (properties.SizeWrong, sizes)):
        if wrong := [row for row in rows if row[2] is not None and row[1] != row[2]]:
            raise violation(wrong)
    for name, may_unlock in (answers.may_unlock or {}).items():
        if may_unlock:
            _judge_leave_to_unlock(state, name)


def _judge_leave_to_unlock(state: CacheState, name: str) -> None:
    """A scheduler acts on it. Withheld leave shows when a legal unlock is refused."""
    request = state.requests[name]
    window_start = max(0, request.row.committed - state.geometry.window)
    if (in_flight := state.first_query_in_flight(name)) is not None:
        window_start = max(0, in_flight + 1 - state.geometry.window)
    if request.swa_lock is SwaLock.RELEASED or window_start < request.row.protected:
        raise properties.LockMissing([(f"leave to drop the SWA lock of {name}", "no", "yes")])


def _freed(state: CacheState, before: Table) -> tuple[int, int]:
    full = len(before) - len(state.table)
    swa = sum(page.live for page in before.values()) - sum(p.live for p in state.table.values())
    has_swa = state.geometry.variant is not Variant.SINGLE
    return full * state.page_size, swa * state.page_size if has_swa else 0
