"""The walk that hands a request's own pages to the tree.

| The tree has      | The request has peers                | It has none         |
|-------------------|--------------------------------------|---------------------|
| nothing           | a new live node                      | a new tombstone     |
| a live node       | free its copy, both sides            | free its full slots |
| a tombstone       | revive the node, free one full copy  | free its full slots |
"""

from typing import NamedTuple

from torch import Tensor

from kvpool.cache.actions import Kind
from kvpool.cache.node import Node
from kvpool.cache.request import Stretch
from kvpool.cache.tokens import Tokens
from kvpool.cache.tree import Tree


class Inserted(NamedTuple):
    last: Node
    shared_slots: list[Tensor]
    """Of the nodes that were there already, in order. They come before any new one."""


def insert(
    tree: Tree,
    node: Node,
    tokens: Tokens,
    row: Tensor,
    stretches: list[Stretch],
    row_start: int = 0,
) -> Inserted:
    """Insert `stretches` of whole pages, which run on from the end of `node` without a gap."""
    shared_slots = []
    for _, end, has_peers in stretches:
        while node.end < end:
            if step := tree.follow(node, tokens, end):
                node = tree.cut(*step)
                _merge(tree, node, row[node.start - row_start : node.end - row_start], has_peers)
                shared_slots.append(node.slots)
            else:
                slots = row[node.end - row_start : end - row_start].clone()
                node = tree.add_leaf(node, tokens[node.end : end], slots, live=has_peers)
    return Inserted(node, shared_slots)


def _merge(tree: Tree, node: Node, duplicate: Tensor, has_peers: bool) -> None:
    if not has_peers:
        tree.actions.free(Kind.FULL_ONLY, duplicate, node.start)
    elif tree.is_live(node):
        tree.actions.free(Kind.BOTH, duplicate, node.start)
    elif node.full.lock_count:
        _revive_locked(tree, node, duplicate)
    else:
        _revive_unlocked(tree, node, duplicate)


def _revive_locked(tree: Tree, node: Node, duplicate: Tensor) -> None:
    """Other rows name the node's full slots, so those stay and only the peers change hands."""
    tree.actions.move_peers(duplicate, node.slots)
    tree.actions.free(Kind.FULL_ONLY, duplicate, node.start)
    tree.swa.add(node.swa)


def _revive_unlocked(tree: Tree, node: Node, duplicate: Tensor) -> None:
    tree.actions.free(Kind.FULL_ONLY, node.slots, node.start)
    node.slots = duplicate.clone()
    tree.swa.add(node.swa)
