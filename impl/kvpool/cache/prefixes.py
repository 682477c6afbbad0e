"""What a cache keeps between requests. That is all that sets the two caches apart."""

from collections.abc import Iterator

from kvpool.cache.request import Request
from kvpool.cache.results import CachedRun, PerPool
from kvpool.cache.tokens import Tokens

NOTHING = PerPool(0, 0)


class Prefixes:
    """This base keeps nothing. Frees are left in the cache's `Actions`, for the caller to drain."""

    def match_length(self, prompt: Tokens) -> int:
        return 0

    def check(self, tokens: Tokens) -> None:
        """Raise ValueError if a sequence that begins so could not be cached."""

    def tokens_held(self, request: Request) -> int:
        """Return how many of the request's tokens its locked prefix is keyed by."""
        return 0

    def attach(self, request: Request) -> None:
        """Lock the match of a new request, write it to the row and set `protected`."""

    def adopt(self, request: Request, *, keeps_running: bool) -> None:
        """Take over the whole pages that the request has committed, and raise `protected`."""

    def unlock_swa(self, request: Request) -> None:
        """Let go of the peers that the request's lock holds."""

    def sole_peer_count(self, request: Request) -> int:
        """Return how many peers `unlock_swa` would make evictable."""
        return 0

    def detach(self, request: Request) -> None:
        """Drop the request's lock."""

    def evict(self, amounts: PerPool) -> PerPool:
        return NOTHING

    def evictable(self) -> PerPool:
        return NOTHING

    def protected(self) -> PerPool:
        return NOTHING

    def runs(self, along: "Tokens | None") -> Iterator[CachedRun]:
        return iter(())
