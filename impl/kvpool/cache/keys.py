"""What the tree is keyed by: each position's token, or with bigram keys the one after it too."""

from kvpool.cache.tokens import Tokens

_TOKEN_BITS = 31


class Keys:
    """A draft model's KV at a position depends on the next token, so n tokens make n - 1 keys.

    Two prefixes of bigrams are equal exactly when their tokens are. So only the first key needs to
    hold a pair, and the rest are a plain slice of the tokens.
    """

    def __init__(self, *, bigram: bool) -> None:
        self.shortfall = int(bigram)

    def check(self, tokens: Tokens) -> None:
        if self.shortfall and any(token >> _TOKEN_BITS for token in tokens[:2]):
            raise ValueError(f"with bigram keys, tokens must be from 0 to 2^{_TOKEN_BITS} - 1")

    def of(self, tokens: Tokens) -> Tokens:
        if not self.shortfall:
            return tokens
        keys = tokens[1:]
        if keys:
            keys[0] += tokens[0] << _TOKEN_BITS
        return keys

    def tokens_of(self, keys: Tokens, start: int) -> list[int]:
        """Undo `of`, for the keys from position `start` on."""
        tokens = keys.tolist()
        if self.shortfall and not start:
            tokens[:1] = divmod(tokens[0], 1 << _TOKEN_BITS)
        return tokens
