"""Routines side by side, each on its own range of the coordinates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flowopt.kernels.blocks import Layout
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.symbolic.formula import Block

Binder = Callable[[Layout], Routine | None]


def blockwise(blocks: Sequence[Block], binders: Sequence[Binder], layout: Layout) -> Any:
    """One routine, all of whose arguments are points. None if no binder gives any."""
    rest = None
    for block, bind in zip(blocks[::-1], binders[::-1], strict=True):
        if own := bind(Layout(block.size, layout.stride)):
            rest = _in_turn(own=own, rest=rest, offset=block.start * layout.stride)
    return rest


@routine
def _in_turn(n: int, a: Floats, b: Floats, c: Floats, *, own: Routine, rest: Routine | None, offset: int) -> None:
    call(own, n, at(a, offset), at(b, offset), at(c, offset))
    if rest:
        call(rest, n, a, b, c)
