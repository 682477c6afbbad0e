"""How far a request's eviction floor may rise."""

from kvpool.cache.request import Request


class Window:
    """`margin` is how many positions behind a frontier keep their peers: at least `size`."""

    def __init__(self, size: int, margin: int, page_size: int) -> None:
        self.size = size
        self._margin = margin
        self._page_size = page_size

    def floor_at(self, frontier: int) -> int:
        return max(0, frontier - self._margin) // self._page_size * self._page_size

    def stale(self, request: Request, frontier: int) -> range:
        """Return the request's own positions whose peers are there but no longer needed."""
        return range(max(request.floor, request.hole_start), self.floor_at(frontier))

    def due(self, batch: list[Request], interval: int) -> list[Request]:
        """Return the requests whose window is at least `interval` past their floor."""
        reach = self.size + interval
        return [
            request
            for request in batch
            if request.frontier - reach >= max(request.floor, request.protected, request.shield)
        ]

    def can_go_back(self, request: Request, length: int) -> bool:
        """Tell whether the request's peers are as a request of that length would need them."""
        if request.swa_unlocked and length - self.size < request.protected:
            return False
        return request.floor <= max(request.hole_start, self.floor_at(length))

    def has_left_prefix(self, request: Request) -> bool:
        """Tell whether the last `size` committed positions are all the request's own."""
        return max(0, request.committed - self.size) >= request.protected
