"""Linearized FTRL, as a scheme."""

from __future__ import annotations

from flowopt.dynamics.scheme import Scheme


class LinearizedLeader(Scheme):
    """A step goes to the minimizer of <sum of all gradients so far, w> + psi / step.

    Unlike in dual averaging, the gradients are not weighted by their steps, and the start leaves no trace.
    """

    _is_lazy = True

    def __init__(self) -> None:
        super().__init__("z = z + grad(w); theta = -step*z", state={"z": 0}, name="linearized_ftrl")
