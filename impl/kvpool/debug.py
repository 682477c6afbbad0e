"""Debug mode: compare the pages found with fixed shapes against `unique`. All of this syncs."""

from collections import Counter

import torch
from torch import Tensor


class PageMismatchError(AssertionError):
    """A free would release other pages than those that its slots lie in or map to."""


def compare_pages(what: str, found: Tensor, named: Tensor) -> None:
    """Require `found` to hold each page of `named` exactly once, page 0 aside, and no other."""
    actual = Counter(found.tolist())
    expected = Counter(page for page in torch.unique(named).tolist() if page)
    if actual != expected:
        raise PageMismatchError(
            f"{what} disagrees with unique: pages missed {sorted(expected - actual)}, "
            f"pages in excess {sorted(actual - expected)}"
        )


def require_equal_offsets(entries: Tensor, pages: Tensor) -> None:
    """Refuse an offset pairing, even one whose first entries happen to reach all of its pages.

    `entries` has one row of the mapping for each of `pages`.
    """
    page_size = entries.shape[1]
    for page, peers in zip(pages.tolist(), entries.tolist(), strict=True):
        if any(peer and peer % page_size != offset for offset, peer in enumerate(peers)):
            raise PageMismatchError(
                f"segment free of an offset pairing: full page {page} has peers {peers}; "
                "release it with free or free_swa"
            )
