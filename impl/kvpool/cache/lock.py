"""One request's hold on a cached prefix."""

from kvpool.cache.node import Node
from kvpool.cache.tree import Tree


class Lock:
    """Holds the full slots from the root to `node`, and the peers of the last window of them.

    Locking splits the tree where that window starts. Nodes never merge, so the same positions
    always make whole nodes, and an unlock undoes exactly its lock whatever was split since.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.node = tree.root
        self._swa_start = 0

    def move_to(self, node: Node) -> None:
        """Hold `node`, which is the present one or a descendant, and the peers of its window."""
        tree = self._tree
        for gained in tree.path(node, self.node.end):
            tree.full.lock(gained.full)
        self.release_swa()
        self.node = node
        self._swa_start = self._cut_at_window()
        for held in self._swa_nodes():
            tree.swa.lock(held.swa)

    def release_swa(self) -> None:
        # The front of a window is the least useful part, so it joins the queue first.
        for held in reversed(self._swa_nodes()):
            self._tree.swa.unlock(held.swa)
        self._swa_start = self.node.end

    def release(self) -> None:
        self.release_swa()
        for held in self._tree.path(self.node):
            self._tree.full.unlock(held.full)

    def sole_peer_count(self) -> int:
        """Return how many peers `release_swa` would make evictable."""
        halves = (node.swa for node in self._swa_nodes())
        return sum(half.token_count for half in halves if half.resident and half.lock_count == 1)

    def live_spans(self) -> list[range]:
        """Return the positions, ascending, whose peers this holds."""
        held = reversed(self._swa_nodes())
        return [range(node.start, node.end) for node in held if node.swa.resident]

    def _swa_nodes(self) -> list[Node]:
        return self._tree.path(self.node, self._swa_start)

    def _cut_at_window(self) -> int:
        """Return where the pages of the window start, having made that a node boundary."""
        tree = self._tree
        start = max(0, self.node.end - tree.window) // tree.page_size * tree.page_size
        nodes = tree.path(self.node, start)
        if nodes and nodes[-1].start < start:
            tree.cut(nodes[-1], start)
        return start
