"""Linearized FTRL, as a scheme for the compiled driver."""

from __future__ import annotations

from flowopt.dynamics.schemes import Scheme
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.stepping.oracle import Oracle
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.problem import Problem


class LinearizedLeader(Scheme):
    """A step goes to the minimizer of <sum of all gradients so far, w> + psi / step, for a single run.

    Unlike in dual averaging, the gradients are not weighted by their steps, and the start leaves no trace.
    """

    name = "linearized_ftrl"
    in_lanes = False
    is_lazy = True

    def is_dual(self, problem: Problem) -> bool:
        return True

    def require_defined(self, problem: Problem) -> None:
        """It is defined for every potential and constraint."""

    def bind(self, problem: Problem, oracle: Oracle, lanes: Lanes) -> Routine:
        layout = lanes.layout
        return _advance(
            gradient=oracle.gradient(),
            mirror=problem.space.mirror(layout),
            g=layout.block(),
            so_far=layout.block(),
            d=layout.d,
        )


@routine
def _advance(
    _: int,
    theta: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    gradient: Routine,
    mirror: Routine,
    g: Floats,
    so_far: Floats,
    d: int,
) -> None:
    call(gradient, 1, g, w)
    for i in range(d):
        total[i] += step[0] * w[i]
        so_far[i] += g[i]
        theta[i] = -step[0] * so_far[i]
    call(mirror, 1, w, theta)
