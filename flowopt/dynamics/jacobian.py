"""The derivative of the gradient flow's field, as a graph of products. None of them need be symmetric."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from flowopt.kernels.blocks import Layout
from flowopt.kernels.graph import COORDINATES, Place
from flowopt.kernels.program import Program
from flowopt.kernels.routine import Routine
from flowopt.kernels.schedule import Output
from flowopt.model.geometry_kernels import MetricKernels
from flowopt.model.maps import Maps, bind_to
from flowopt.model.problem import Problem
from flowopt.model.structure import Structure, values_of


def flow_jacobian(problem: Problem, layout: Layout) -> Routine:
    """`routine(out, w, u)`: along a change `u` of theta or, under a metric, of the point."""
    return _bound(problem, layout, is_push=False)


def push_forward(problem: Problem, layout: Layout) -> Routine:
    """`routine(out, w, u)`: the inverse metric times `u`, within the equalities. So a change of theta moves w."""
    return _bound(problem, layout, is_push=True)


def _bound(problem: Problem, layout: Layout, *, is_push: bool) -> Routine:
    return bind_to(problem, _program(Structure.of(problem, layout.d), is_push), values_of(problem), layout)


@lru_cache(maxsize=256)
def _program(structure: Structure, is_push: bool) -> Program:
    maps = Maps(structure)
    w, u = (maps.graph.read(Place(block), COORDINATES) for block in (1, 2))
    maps.point = w
    change: Any
    if is_push:
        change = maps.solve(w, u)
    elif isinstance(structure.geometry, MetricKernels):
        # From metric @ field = -g, by the product rule.
        change = maps.solve(w, maps.dual(w, maps.solve(w, maps.grad(w)), u) - maps.grad(w, u))
    else:
        # Under equalities this leaves out a term along their normals, to which the point is blind.
        change = maps.reduce(w, -maps.grad(w, maps.solve(w, u)))
    return Program([Output(Place(0), change, COORDINATES)])
