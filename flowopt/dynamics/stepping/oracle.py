"""What a scheme may ask about the objective."""

from __future__ import annotations

from flowopt.kernels.blocks import Layout
from flowopt.kernels.gather import Selection
from flowopt.kernels.routine import Routine
from flowopt.model.data import DataRoutines
from flowopt.model.routines import Smooth


class Oracle:
    """The objective, for the lanes of one thread. Each method binds a new routine: see `Smooth`."""

    def __init__(self, objective: Smooth, layout: Layout) -> None:
        self.objective, self.layout = objective, layout

    def value(self) -> Routine:
        return self.objective.value(self.layout)

    def gradient(self) -> Routine:
        return self.objective.gradient(self.layout)

    def product(self) -> Routine:
        return self.objective.product(self.layout)


class SampledOracle(Oracle):
    """The mean loss of each lane's sample, which stays the same until the step ends."""

    objective: DataRoutines

    def __init__(self, objective: DataRoutines, layout: Layout, sample: Selection) -> None:
        super().__init__(objective, layout)
        self.sample = sample

    def value(self) -> Routine:
        return self.objective.mean("value", self.layout, self.sample)

    def gradient(self) -> Routine:
        return self.objective.mean("gradient", self.layout, self.sample)

    def product(self) -> Routine:
        return self.objective.mean("product", self.layout, self.sample)
