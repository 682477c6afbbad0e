"""The model's language.

- A position's tag stands for its KV: it follows from the salt, and all tokens up to its own.
- The next token follows from the last tag, so each prompt has one right answer, which never ends.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ANSWER_TOKENS = range(100, 256)  # Apart from those that generated prompts are made of.
_PRIME = 2**61 - 1
_AHEAD = 16  # Tokens to make at a time.


class Text:
    """A prompt, and as much of its answer as has been needed."""

    def __init__(self, prompt: bytes, salt: int = 0) -> None:
        self._salt = salt
        self._tokens = bytearray(prompt)
        self._tags = np.zeros(0, np.int64)

    def tokens(self, start: int, stop: int) -> bytes:
        self._reach(stop)
        return bytes(self._tokens[start:stop])

    def tags(self, start: int, stop: int) -> NDArray[np.int64]:
        """All are above 0."""
        self._reach(stop)
        return self._tags[start:stop]

    def tag(self, length: int) -> int:
        """That of the last of so many tokens."""
        self._reach(length)
        return int(self._tags[length - 1])

    def sample(self, length: int) -> int:
        """What the model says after that many tokens. Inside the prompt it is only a guess."""
        return _token_after(self.tag(length))

    def continued(self, start: int, tokens: Sequence[int]) -> "Text":
        """The text that has those tokens from `start` on. This one, if they are not all tokens."""
        is_same = list(self.tokens(start, start + len(tokens))) == list(tokens)
        if is_same or not all(0 <= token < 256 for token in tokens):
            return self
        return Text(self.tokens(0, start) + bytes(list(tokens)), self._salt)

    def _reach(self, length: int) -> None:
        if length <= len(self._tags):
            return
        tag, tags = int(self._tags[-1]) if len(self._tags) else self._salt << 20, []
        for position in range(len(self._tags), length + _AHEAD):
            if position == len(self._tokens):
                self._tokens.append(_token_after(tag))
            tag = (tag * 1_000_003 + (self._tokens[position] + 1) * 7_919_000_023) % _PRIME + 1
            tags.append(tag)
        self._tags = np.concatenate([self._tags, tags])


def _token_after(tag: int) -> int:
    return ANSWER_TOKENS[(tag >> 5) % len(ANSWER_TOKENS)]
