"""Which request holds which row, and the checks that a call makes before it changes anything."""

from collections.abc import Iterable

from kvpool.arguments import as_count
from kvpool.cache.request import Request
from kvpool.cache.tokens import Tokens


class Roster:
    def __init__(self, row_count: int, row_length: int) -> None:
        self.row_count = row_count
        self.row_length = row_length
        self.running: dict[int, Request] = {}
        self._free_rows = list(reversed(range(row_count)))

    def enter(self, prompt: Tokens, shield: int) -> Request:
        if not prompt:
            raise ValueError("a prompt needs at least 1 token")
        self.check_fits(len(prompt))
        if not self._free_rows:
            raise RuntimeError(f"no free row: all {self.row_count} hold running requests")
        request = Request(self._free_rows.pop(), prompt, len(prompt), shield)
        self.running[request.row] = request
        return request

    def leave(self, request: Request) -> None:
        del self.running[request.row]
        self._free_rows.append(request.row)
        request.protected = request.committed = request.allocated = request.floor = 0

    def check_running(self, request: Request) -> None:
        if not isinstance(request, Request):
            raise TypeError(f"expected a Request from admit, not {type(request).__name__}")
        if not request.running:
            raise ValueError("the request has already been finished, aborted or retracted")
        if self.running.get(request.row) is not request:
            raise ValueError("the request was not admitted by this cache")

    def check_idle(self, request: Request, operation: str) -> None:
        self.check_running(request)
        if request.queries_in_flight:
            raise RuntimeError(f"{operation} while a step of the request is in flight: retire it")

    def check_fits(self, length: int) -> None:
        if length > self.row_length:
            raise ValueError(f"a request of {length} tokens exceeds row_length {self.row_length}")

    def as_batch(self, requests: Iterable[Request]) -> list[Request]:
        if not isinstance(requests, Iterable):
            raise TypeError(f"requests must be a sequence, not {type(requests).__name__}")
        batch = list(requests)
        for request in batch:
            self.check_running(request)
        if len(set(batch)) < len(batch):
            raise ValueError("a request appears twice in the batch")
        return batch

    def as_decoding_batch(self, requests: Iterable[Request], token_count: int) -> list[Request]:
        """As `as_batch`, for requests that are each to grow by `token_count` output tokens."""
        batch = self.as_batch(requests)
        for request in batch:
            if request.committed < request.prompt_length:
                raise ValueError(
                    f"the request in row {request.row} still has "
                    f"{request.prompt_left} prompt token(s) to prefill"
                )
            self.check_fits(request.committed + token_count)
        return batch


def check_one_each(name: str, value_count: int, batch: list[Request]) -> None:
    if value_count != len(batch):
        raise ValueError(f"{name} has length {value_count}, but requests has length {len(batch)}")


def chunk_ends(batch: list[Request], token_counts: Iterable[int] | None) -> list[int]:
    """Return each request's length after a prefill of that many tokens, or of its whole prompt."""
    if token_counts is None:
        token_counts = [max(1, request.prompt_left) for request in batch]
    if not isinstance(token_counts, Iterable):
        raise TypeError(f"token_counts must be a sequence, not {type(token_counts).__name__}")
    counts = [as_count("each of token_counts", count, minimum=1) for count in token_counts]
    check_one_each("token_counts", len(counts), batch)
    for request, count in zip(batch, counts, strict=True):
        if count > request.prompt_left:
            raise ValueError(
                f"cannot prefill {count} token(s): the request in row {request.row} "
                f"has {request.prompt_left} left"
            )
    return [request.committed + count for request, count in zip(batch, counts, strict=True)]
