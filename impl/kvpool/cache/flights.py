"""Steps that have been scheduled and have not yet run to their end."""

from collections import deque

from kvpool.cache.request import Request


class Flights:
    """Without overlap there are none: each step is taken as done when the next call comes."""

    def __init__(self, *, overlap: bool) -> None:
        self._overlap = overlap
        self.batches: deque[list[Request]] = deque()

    def launch(self, batch: list[Request]) -> None:
        """Call this before the step's tokens are committed."""
        if self._overlap:
            self.batches.append(batch)
            for request in batch:
                request.queries_in_flight.append(request.committed)

    def retire(self) -> list[Request]:
        """Return the requests that the oldest step was the last to read."""
        if not self.batches:
            raise RuntimeError("no step is in flight")
        batch = self.batches.popleft()
        for request in batch:
            del request.queries_in_flight[0]
        return [request for request in batch if not request.queries_in_flight]
