"""A node of the radix tree, and the account that each pool keeps of the nodes."""

from torch import Tensor

from kvpool.cache.tokens import Tokens


class Node:
    """Positions [start, end) of a cached prefix: whole pages, with all their peers or none."""

    __slots__ = ("children", "end", "full", "key", "parent", "slots", "start", "swa")

    def __init__(self, parent: "Node | None", key: Tokens, slots: Tensor) -> None:
        self.parent: Node = parent or self
        self.start: int = parent.end if parent else 0
        self.end: int = self.start + len(key)
        self.key = key
        self.slots = slots
        self.children: dict[bytes, Node] = {}
        self.full = Half(self)
        self.swa = Half(self)


class Half:
    """A node's standing in one pool. It can be locked while it is not resident."""

    __slots__ = ("lock_count", "newer", "node", "older", "resident")
    older: "Half"
    newer: "Half"

    def __init__(self, node: Node) -> None:
        self.node = node
        self.resident = False
        self.lock_count = 0

    @property
    def token_count(self) -> int:
        return self.node.end - self.node.start

    def link_before(self, newer: "Half") -> None:
        self.older, self.newer = newer.older, newer
        self.older.newer = newer.older = self

    def unlink(self) -> None:
        self.older.newer, self.newer.older = self.newer, self.older
        del self.older, self.newer


class Account:
    """One pool's cached tokens: two counters, and a queue of the evictable halves.

    Locked halves are out of the queue, so finding a victim never skips any, and a half's age is the
    time since its last unlock.
    """

    def __init__(self, root: Node) -> None:
        self.evictable = 0
        self.protected = 0
        # The queue is a ring, and this marks both of its ends.
        self._ends = Half(root)
        self._ends.older = self._ends.newer = self._ends

    def oldest(self) -> Node:
        return self._ends.newer.node

    def add(self, half: Half) -> None:
        half.resident = True
        if half.lock_count:
            self.protected += half.token_count
        else:
            self.evictable += half.token_count
            half.link_before(self._ends)

    def remove(self, half: Half) -> None:
        """Take out a half that is not locked."""
        half.resident = False
        self.evictable -= half.token_count
        half.unlink()

    def lock(self, half: Half) -> None:
        half.lock_count += 1
        if half.lock_count == 1 and half.resident:
            token_count = half.token_count
            self.evictable -= token_count
            self.protected += token_count
            half.unlink()

    def unlock(self, half: Half) -> None:
        half.lock_count -= 1
        if half.lock_count == 0 and half.resident:
            token_count = half.token_count
            self.protected -= token_count
            self.evictable += token_count
            half.link_before(self._ends)

    def split(self, front: Half, back: Half, *, front_is_older: bool) -> None:
        """Give `front`, just cut from `back`, the same standing and the next place in the queue."""
        front.resident, front.lock_count = back.resident, back.lock_count
        if back.resident and not back.lock_count:
            front.link_before(back if front_is_older else back.newer)
