"""The formulas of a rule's modified equation, written out for one problem in its named variables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import Vector
from flowopt.symbolic.constants import exact
from flowopt.symbolic.expansion import Writer, expand
from flowopt.symbolic.formula import DIMENSION, Formula, Values
from flowopt.symbolic.reading.algebra import Algebra
from flowopt.symbolic.rules.maps import THETA, Dual, Grad, Primal, RuleMap, Solve, W
from flowopt.symbolic.series.differentials import Differentials, Entries, FlowEquations
from flowopt.symbolic.series.readable import MAX_SIZE, written_in_full


class RuleWriter(Writer):
    """`equations` and `shown` are what `written_out` gives for the problem, and `values` are the rule's own."""

    def __init__(self, problem: Problem, equations: FlowEquations, shown: Values, values: Values) -> None:
        d = len(equations.variables)
        super().__init__(Formula(sp.S.Zero, (W,), ()), {**values, DIMENSION: d}, equations.variables, 0, Algebra())
        self._problem, self._equations, self._shown = problem, equations, shown
        self._taken = {symbol.name for symbol in (*shown, *equations.variables)}
        self._applied = cache(self._apply)

    def column(self, node: sp.Expr, *, is_number: bool = False) -> Entries:
        return tuple(self.write(node, i) for i in range(1 if is_number else len(self.variables)))

    def _compute(self, node: sp.Basic, index: int) -> sp.Basic:
        if node == THETA:
            node = Dual(W)
        if isinstance(node, RuleMap):
            return self._applied(node)[index]
        if not node.is_Symbol or node in (W, DIMENSION):
            return super()._compute(node, index)
        if node in self.values:
            # A parameter whose name means something else in the problem gives way to its value.
            is_clash = node.name in self._taken and not isinstance(node, Vector)
            return exact(self.values[node]) if is_clash else super()._compute(node, index)
        name = node.name + str(index + 1) * (isinstance(node, Vector) and len(self.variables) > 1)
        if name in self._taken:
            raise FormulaError(f"The problem and the scheme both use the name {name!r}. Rename it in one of them.")
        return sp.Symbol(name, real=True)

    def _apply(self, node: RuleMap) -> Entries:
        equations, problem = self._equations, self._problem
        x, *vectors = map(self.column, node.args)
        if isinstance(node, Primal) or (isinstance(node, Dual) and not vectors):
            return self._mirror(x, is_inverse=isinstance(node, Primal))
        # The vectors stay fixed under the derivatives.
        held = [tuple(sp.Dummy(real=True) for _ in vector) for vector in vectors]
        places = dict(zip(sum(held, self.variables), sum(vectors, x), strict=True))
        entries: Sequence[sp.Expr]
        if isinstance(node, Grad):
            entries = equations.gradient
        elif isinstance(node, Dual | Solve):
            entries = [*(equations.metric if isinstance(node, Dual) else self._inverse) * sp.Matrix(held.pop(0))]
        else:
            loss = expand(problem.objective._formula, problem.objective._values, len(x))[0]
            entries = [loss.expression.xreplace(dict(zip(loss.variables, self.variables, strict=True)))]
        for direction in held:
            entries = calculus.directionals(entries, dict(zip(self.variables, direction, strict=True)))
        return tuple(entry.xreplace(places) for entry in entries)

    @cached_property
    def _inverse(self) -> sp.Matrix:
        """The metric's, within the equalities."""
        differentials, d = Differentials(self._equations, is_primal=False, for_reading=True), len(self.variables)
        entries = [entry for force in sp.eye(d).tolist() for entry in differentials.motion(tuple(force))]
        return sp.Matrix(d, d, written_in_full(entries, differentials.definitions, self._equations.facts, MAX_SIZE))

    def _mirror(self, x: Entries, *, is_inverse: bool) -> Entries:
        potential, space = self._problem.geometry, self._problem._space
        assert isinstance(potential, Potential)
        kernels = potential.kernels
        entries = kernels.derivation.shown_inverse if is_inverse else kernels.slopes
        if not isinstance(entries, tuple) or (is_inverse and self._equations.levels and space.softmax is None):
            raise FormulaError("The field has primal(...), which is no formula on this problem. Use modified_flow.")
        variables = kernels.derivation.dual_variables if is_inverse else kernels.variables
        values = {**potential._values, DIMENSION: len(x)}
        writer = Writer(replace(potential._formula, variables=variables), values, x, 0, self.algebra)
        places = {} if potential._formula.is_vector else dict(zip(variables, x, strict=True))
        places |= {
            name: exact(values[name]) for name in self._shown if values.get(name) not in (None, self._shown[name])
        }
        column = [writer.write(entries[i % len(entries)], i).xreplace(places) for i in range(len(x))]
        scale = exact(space.softmax[1]) / sp.Add(*column) if is_inverse and space.softmax else 1
        return tuple(scale * entry for entry in column)
