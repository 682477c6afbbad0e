"""Which pages may be freed: the record behind `pool.page_held`. Not kept at level off."""

import torch
from torch import Tensor

# A page pending from a segment free counts as released: nothing may name it again either.
_RELEASED = 0
_HELD = 1
_PENDING_IN_SET = 2


class Holdings:
    """One byte a page."""

    def __init__(self, page_count: int, device: torch.device) -> None:
        self._states = torch.zeros(page_count + 1, dtype=torch.uint8, device=device)
        self._padding_state = self._states[:1]

    def reset(self) -> None:
        self._states.fill_(_RELEASED)

    def mark_held(self, pages: Tensor) -> None:
        self._states.index_fill_(0, pages, _HELD)

    def mark_released(self, pages: Tensor) -> None:
        self._states.index_fill_(0, pages, _RELEASED)

    def mark_pending_in_set(self, pages: Tensor) -> None:
        self._states.index_fill_(0, pages, _PENDING_IN_SET)
        # Unmapped entries arrive as page 0, which is never held.
        self._padding_state.fill_(_RELEASED)

    def may_free_once(self, pages: Tensor) -> Tensor:
        """True where a page is held and no earlier element of `pages` names it."""
        ordered, order = pages.sort(stable=True)
        allowed = self._states.index_select(0, ordered) == _HELD
        allowed[1:].logical_and_(ordered[1:] != ordered[:-1])
        return torch.empty_like(allowed).scatter_(0, order, allowed)

    def may_free_in_set(self, pages: Tensor) -> Tensor:
        """True where a page is held, or pending from another set-shaped free."""
        return self._states.index_select(0, pages) != _RELEASED
