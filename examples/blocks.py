"""A small engine with an API of its own, for `blocks_adapter.py` to adapt.

It keeps blocks in Python lists and finds cached prefixes by a dictionary, where SGLang has tensors
and a tree. It knows nothing of kvcheck.
"""

from dataclasses import dataclass, field


class OutOfBlocks(Exception):
    pass


class BlockPool:
    """Each block has a twin in the window pool, until `drop_window`."""

    def __init__(self, block_count: int, window_block_count: int) -> None:
        self.spare = list(range(block_count))
        self.window_spare = list(range(window_block_count))
        self.twin: dict[int, int] = {}

    def take(self, count: int) -> list[int]:
        if count > min(len(self.spare), len(self.window_spare)):
            raise OutOfBlocks
        blocks = [self.spare.pop() for _ in range(count)]
        self.twin.update((block, self.window_spare.pop()) for block in blocks)
        return blocks

    def drop_window(self, blocks: list[int]) -> None:
        self.window_spare += [self.twin.pop(block) for block in blocks if block in self.twin]

    def give_back(self, blocks: list[int]) -> None:
        self.drop_window(blocks)
        self.spare += blocks


@dataclass
class Sequence:
    tokens: list[int]
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # Tokens.
    shared: int = 0  # The blocks at its front that the index owns.


@dataclass
class Entry:
    block: int
    users: int = 0


class BlockManager:
    """It keeps a sequence's window blocks until the sequence ends."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self.block_size = block_size
        self.index: dict[tuple[int, ...], Entry] = {}  # By all the tokens up to a block's end.
        self.sequences: dict[str, Sequence] = {}

    def open(self, name: str, prompt: list[int]) -> None:
        sequence = self.sequences[name] = Sequence(list(prompt))
        for key in self._keys(prompt[:-1]):
            if key not in self.index:
                break
            self.index[key].users += 1
            sequence.blocks.append(self.index[key].block)
        sequence.shared = len(sequence.blocks)
        sequence.computed = sequence.shared * self.block_size

    def step(self, token_counts: dict[str, int]) -> None:
        """Compute that many more tokens of each sequence, or of none."""
        needs = {}
        for name, count in token_counts.items():
            sequence = self.sequences[name]
            needs[name] = -(-(sequence.computed + count) // self.block_size) - len(sequence.blocks)
        shortage = sum(needs.values()) - min(len(self.pool.spare), len(self.pool.window_spare))
        if shortage > sum(not entry.users for entry in self.index.values()):
            raise OutOfBlocks
        self.shrink(shortage)
        for name, count in token_counts.items():
            self.sequences[name].blocks += self.pool.take(needs[name])
            self.sequences[name].computed += count

    def close(self, name: str) -> None:
        sequence = self.sequences.pop(name)
        keys = self._keys(sequence.tokens[: sequence.computed])
        for position, block in enumerate(sequence.blocks):
            if position < sequence.shared:
                self.index[keys[position]].users -= 1
            elif position < len(keys) and keys[position] not in self.index:
                self.index[keys[position]] = Entry(block)
            else:
                self.pool.give_back([block])

    def shrink(self, block_count: int) -> None:
        """The longest prefixes go first, so that none loses the block before it."""
        idle = sorted((key for key, entry in self.index.items() if not entry.users), key=len)
        for key in idle[::-1][: max(0, block_count)]:
            self.pool.give_back([self.index.pop(key).block])

    def _keys(self, tokens: list[int]) -> list[tuple[int, ...]]:
        size = self.block_size
        return [tuple(tokens[:end]) for end in range(size, len(tokens) + 1, size)]
