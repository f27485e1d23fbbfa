"""Where runs move: a geometry, within a constraint or not. This is all that the flow and the schemes see."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.kernels.blocks import Layout
from flowopt.kernels.routine import Routine
from flowopt.model.metric import Metric
from flowopt.model.mirror import MirrorMap
from flowopt.model.points import Points
from flowopt.solvers.projection import Region


class Space:
    """A geometry with no constraint. Each method binds a new routine, or gives None if there is no work."""

    has_constraint = has_equalities = False
    # Whether the constraint asks more than the geometry's domain does.
    is_restricted = False
    # Whether the constraint has faces that a path can reach, slide along and leave.
    has_inequalities = False
    # (k, s) if the constraint only fixes the sum s, and adding c to theta multiplies the point by exp(k c).
    softmax: tuple[float, float] | None = None

    def __init__(self, geometry: MirrorMap | Metric, dimension: int | None = None) -> None:
        self.geometry = geometry
        # The number of coordinates, if the models or the constraint fix it.
        self.dimension = dimension

    def region(self, d: int) -> Region:
        """The constraint for the solvers, less the inequalities that the geometry's domain makes redundant."""
        return Region()

    def equalities(self, d: int) -> tuple[Any, np.ndarray]:
        """`(A, b)` with independent rows, of shapes (m, d) and (m,). A is sparse if it was given so."""
        return np.empty((0, d)), np.empty(0)

    @property
    def in_lanes(self) -> bool:
        """Whether all the routines take a stride above 1."""
        return self.geometry._routines.in_lanes

    @property
    def is_diagonal(self) -> bool:
        """Whether the Hessian or the metric is."""
        geometry = self.geometry
        return geometry._routines.separable or (isinstance(geometry, Metric) and geometry.kernels.matrix.is_diagonal())

    def settle(self, points: Points) -> None:
        """Move onto the constraint the points that miss it only by the rounding of a type such as float32."""

    def require_feasible(self, points: Points) -> None:
        """Raise unless every point meets the constraint, up to rounding."""

    def require_flow(self) -> None:
        """Raise, naming the case, if the flow is not supported."""

    def mirror(self, layout: Layout) -> Routine:
        """`routine(w, theta)`: the Bregman projection of the point whose gradient is `theta`.

        What `w` holds on entry is a guess, or NaN. `theta` becomes the gradient at `w`, by the removal of the
        multipliers and not by way of `w`, which may have underflowed. For a potential only.
        """
        assert isinstance(self.geometry, MirrorMap)
        return self.geometry._routines.inverse(layout)

    def project_step(self, layout: Layout) -> Routine | None:
        """`routine(u, w)`: `u` becomes its projection in the metric at `w`."""
        return None

    def reduce(self, layout: Layout, ridge: float = 0.0) -> Routine | None:
        """`routine(g, w)`: add the equalities' multipliers to `g`, so that -H^-1 g is the flow's velocity at `w`.

        With a `ridge`, the multipliers of several equalities are approximate, and stay smooth where weights vanish.
        """
        return None
