"""A problem's maps in a graph: each is its formula where it has one, and otherwise a call of a routine."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from itertools import islice
from typing import Any

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.kernels import functions
from flowopt.kernels.blocks import Layout
from flowopt.kernels.graph import COORDINATES, Argument, Column, Graph, Node, Value, axis_name
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.program import Program
from flowopt.kernels.routine import Routine
from flowopt.kernels.translation import Translation
from flowopt.model.geometry_kernels import PotentialKernels
from flowopt.model.kernels import FormulaKernels
from flowopt.model.problem import Problem
from flowopt.model.routines import Smooth
from flowopt.model.softmax import softmax
from flowopt.model.space import Space
from flowopt.model.structure import MOST_UNROLLED, Structure, block_owner
from flowopt.symbolic.arrays import Apply, Vector
from flowopt.symbolic.formula import DIMENSION, Values
from flowopt.symbolic.rewrites.stabilize import stabilize
from flowopt.symbolic.rules import maps as nodes
from flowopt.symbolic.selections import symmetric_part

UNDERFLOW = 1e-300
_POINT = Vector("<point>", DIMENSION)


def bind_to(problem: Problem, program: Program, values: Mapping[str, Values], layout: Layout) -> Routine:
    """A program of `Maps`, with the problem's own routines for its calls."""
    space, objective = problem._space, problem.objective._routines
    return program.bind(values, layout, lambda target: routine_for(target, space, objective, values, layout))


def routine_for(target: Any, space: Space, objective: Smooth, values: Mapping[str, Values], layout: Layout) -> Routine:
    """What a graph of `Maps` calls."""
    if isinstance(target, tuple):
        owner, kernel = target
        return kernel.bind(values[owner], layout)
    binders: dict[str, Callable[[Layout], Any]] = {
        "value": objective.value,
        "gradient": objective.gradient,
        "product": objective.product,
        "inside": objective.inside,
        "mirror": space.mirror,
        "solve": space.geometry._routines.solve,
        "root": space.geometry._routines.root,
        "reduce": space.reduce,
        "project": space.project_step,
    }
    return binders[target](layout)


class Maps:
    """The maps at points of one graph. `solvers` gives those of a built-in scheme's own, by name."""

    def __init__(self, structure: Structure, solvers: Callable[..., Value] | None = None) -> None:
        self.structure, self._solvers = structure, solvers
        self.graph = Graph(structure.d, structure.lengths, structure.dense)
        # Where iterative solvers start: the present point, which must be set before they are used.
        self.point: Any = None
        # The points at which the gradient was taken, and those that the mirror map gave.
        self.visited: list[Value] = []
        self.mirrored: dict[Value, tuple[Value, Value]] = {}
        self._images: dict[Value, Value] = {}
        # If not, the geometry's kernels are called, and none of their inner nodes is in the graph.
        self.inlines_geometry = True

    def translation(self, known: Mapping[sp.Symbol, Any]) -> Callable[[sp.Expr], Any]:
        """For the formulas of a rule, whose names have these values or else are its parameters."""

        def special(node: sp.Basic) -> Any:
            if not isinstance(node, nodes.RuleMap):
                return None
            if isinstance(node, nodes.Solver) and self._solvers:
                return self._solvers(self, str(node.args[0]), *map(translate, node.args[1:]))
            if isinstance(node, nodes.Noise):
                return self.noise(int(node.args[0]), *map(translate, node.args[1:]))
            method = {nodes.Grad: self.grad, nodes.Dual: self.dual, nodes.Solve: self.solve, nodes.Value: self.value}
            args = [*map(translate, node.args)]
            return self.primal(*args)[0] if isinstance(node, nodes.Primal) else method[type(node)](*args)  # type: ignore[operator]

        translate = Translation(self.graph, "rule", known, special=special)
        return lambda formula: translate(_stable(formula))

    def pair(self, w: Value, theta: Value) -> None:
        """Take note that these are each other's images, so that neither is computed from the other."""
        self._images[w] = theta
        self.mirrored.setdefault(theta, (w, theta))

    def value(self, x: Value) -> Node:
        if self.structure.objective and not self.structure.objective.formula.has_value:
            raise FormulaError("This rule takes value(), and an Operator has none. Use grad(), which gives its field.")
        if (kernels := self.structure.objective) is None or not self._fits(kernels):
            return self.graph.call("value", Argument(None, True, None), Argument(x))[0]  # type: ignore[return-value]
        return kernels.value.inline(self.graph, "objective", x, is_number=True)

    def grad(self, x: Value, *vectors: Value) -> Value:
        self.visited += [] if vectors else [x]
        if (kernels := self.structure.objective) is not None:
            return self._kernel("objective", kernels, kernels.derivative(len(vectors)), x, *vectors)
        if len(vectors) > 1:
            raise FormulaError(
                "This takes a third derivative of the objective. That needs a formula, with any arrays in params= and "
                "not in data=. Write it so, or ask for fewer terms."
            )
        return self._call("product" if vectors else "gradient", x, *vectors)

    def dual(self, x: Value, *vectors: Value) -> Value:
        if not vectors and x in self._images:
            return self._images[x]
        geometry = self.structure.geometry
        return self._kernel("geometry", geometry, geometry.derivative(len(vectors)), x, *vectors)

    def primal(self, z: Value) -> tuple[Value, Value]:
        """The point, and z without the projection's multiplier."""
        if z not in self.mirrored:
            structure, geometry = self.structure, self.structure.geometry
            assert isinstance(geometry, PotentialKernels)
            if structure.parts:
                self.mirrored[z] = self._by_block(z)
            elif structure.is_softmax and self._fits(geometry):
                self.mirrored[z] = softmax(self.graph, geometry, z)
            elif geometry.inverse is not None and not structure.has_constraint:
                self.mirrored[z] = self._kernel("geometry", geometry, geometry.inverse, z), z
            else:
                w, theta = self.graph.call("mirror", Argument(self.point, True), Argument(z, True))
                self.mirrored[z] = w, theta
            self.pair(*self.mirrored[z])
        return self.mirrored[z]

    def _by_block(self, z: Value) -> tuple[Value, Value]:
        graph, entries, images = self.graph, iter(self.graph.entries(z)), []
        for k, (size, kernels, is_softmax) in enumerate(self.structure.parts):
            assert kernels.inverse is not None
            own, axis = Column(graph, [*islice(entries, size)]), axis_name(block_owner(k), DIMENSION)
            pair = (
                softmax(graph, kernels, own, block_owner(k))
                if is_softmax
                else (kernels.inverse.inline(graph, block_owner(k), own), own)
            )
            images.append([graph.entries(image, axis) for image in pair])
        w, theta = (Column(graph, sum(side, ())) for side in zip(*images, strict=True))
        return w, theta

    def solve(self, x: Value, v: Value, *, is_free: bool = False) -> Value:
        """If it `is_free`, the equalities are left to a projection that follows."""
        geometry = self.structure.geometry
        if x != self.point and geometry.margins:
            # A stage must not cross an edge by underflow alone.
            x = self.within(self.graph.where(abs(x) + abs(self.point) < UNDERFLOW, self.point, x), closed=True)
        v = v if is_free else self.reduce(x, v)
        if geometry.solve is None:
            return self._call("solve", x, v)
        return self._kernel("geometry", geometry, geometry.solve, x, v)

    def reduce(self, x: Value, g: Value) -> Value:
        """With the multipliers of any equalities, as in `Space.reduce`."""
        return self.graph.call("reduce", Argument(g, True), Argument(x))[0] if self.structure.has_equalities else g

    def noise(self, number: int, x: Value | None = None) -> Value:
        """By the transform of Box and Muller. The call's target is the number."""
        graph, uniform = self.graph, Argument(None, True)
        size, phase = graph.call(number, uniform, uniform)
        normal = graph.apply("sqrt", -2 * graph.apply(functions.log, size)) * graph.apply(functions.arcsine_law, phase)
        if x is None:
            return normal
        if self.structure.geometry.separable:
            return graph.apply("sqrt", self.dual(x, graph.number(1))) * normal
        return self._call("root", x, normal)

    def symmetrized(self, u: Value) -> Value:
        if not (blocks := self.structure.symmetric):
            return u
        return Translation(self.graph, "symmetry", {_POINT: u})(Apply(symmetric_part(blocks), _POINT))

    def project(self, u: Value) -> Value:
        """On the symmetric matrices, and on the constraint in the metric at the present point."""
        u = self.symmetrized(u)
        if not self.structure.has_constraint:
            return u
        return self.graph.call("project", Argument(u, True), Argument(self.point))[0]

    def within(self, x: Value, *, closed: bool) -> Value:
        """The point, or NaN outside the geometry's domain and, unless `closed`, where the metric is infinite."""
        geometry = self.structure.geometry
        if not geometry.margins:
            return x
        return self._kernel("geometry", geometry, geometry.inside if closed else geometry.interior, x)

    def strictly_within(self, x: Value) -> Value:
        """The point, or NaN outside the geometry's domain or on any edge of it. That is far cheaper to tell."""
        geometry = self.structure.geometry
        return self._kernel("geometry", geometry, geometry.strictly_inside, x) if geometry.margins else x

    def inside(self, x: Value) -> Value:
        """The point, or NaN outside the objective's domain."""
        if not self.structure.has_domain:
            return x
        kernels = self.structure.objective
        return self._call("inside", x) if kernels is None else self._kernel("objective", kernels, kernels.inside, x)

    def _fits(self, kernels: FormulaKernels) -> bool:
        return kernels.formula.is_vector or self.graph.d is not None

    def _kernel(self, owner: str, kernels: FormulaKernels, kernel: Kernel, *points: Value) -> Value:
        if self._fits(kernels) and (self.inlines_geometry or owner != "geometry"):
            return kernel.inline(self.graph, owner, *points)
        if len(points) > 3:
            raise FormulaError(
                f"So high a derivative takes at most {MOST_UNROLLED} named variables. Use the vector form."
            )
        return self._call((owner, kernel), *points)

    def _call(self, target: Hashable, *points: Value) -> Value:
        return self.graph.call(target, Argument(None, True, COORDINATES), *map(Argument, points))[0]


@cache
def _stable(formula: sp.Expr) -> sp.Expr:
    return stabilize(formula) if formula.has(sp.exp, sp.log) else formula
