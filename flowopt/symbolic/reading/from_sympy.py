"""Turn a SymPy expression into the syntax tree that its text would have given."""

from __future__ import annotations

from collections.abc import Collection

import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.matrices.expressions.matexpr import MatrixElement

from flowopt.errors import FormulaError
from flowopt.symbolic.constants import decimal, exact
from flowopt.symbolic.reading.syntax import MAX_NESTING, TOO_DEEP, Tree, plain_name

_OPERATIONS = {sp.Add: "+", sp.Mul: "*", sp.Pow: "^", sp.And: "and", sp.Or: "or", sp.Not: "not"}
_AS_TEXT = "Write the vector form as text, as in 'sum(w*log(w))' or 'dot(w, Q @ w)/2'."


class Translator:
    """Translates SymPy expressions, and collects what they say about their names."""

    def __init__(self, declared: Collection[str]) -> None:
        self._declared = declared
        # For each name, the length of each of its axes: an integer, or a symbolic expression.
        self.shapes: dict[str, tuple[sp.Expr, ...]] = {}
        # 1 or -1 for each name whose sign is assumed.
        self.signs: dict[str, int] = {}
        self._dummies: dict[str, sp.Basic] = {}
        self._ranges: dict[sp.Symbol, tuple[sp.Expr, sp.Expr]] = {}
        self._starts: dict[tuple[str, int], sp.Expr] = {}
        self._lengths: dict[sp.Symbol, Tree] = {}
        self._known: dict[tuple[int, sp.Symbol | None], tuple[Tree, sp.Basic]] = {}
        self._depth = 0

    def translate(self, expression: sp.Basic) -> Tree:
        tree = self._node(expression, None)
        if not self._lengths:
            return tree
        # The n of Sum(..., (i, 1, n)) may be met before its sum, so read once more, knowing what it is.
        for length in self._lengths:
            self.shapes.pop(plain_name(length), None)
            self.signs.pop(plain_name(length), None)
        self._known.clear()
        return self._node(expression, None)

    def note(self, symbol: sp.Basic, *shape: sp.Expr) -> Tree:
        """Record a symbol's shape and sign, and give its node."""
        name = plain_name(symbol)
        if self.shapes.setdefault(name, shape) != shape:
            raise FormulaError(f"{name!r} is used with two shapes, {self.shapes[name]} and {shape}. {_AS_TEXT}")
        if isinstance(symbol, sp.Dummy) and self._dummies.setdefault(name, symbol) != symbol:
            raise FormulaError(f"Two Dummy symbols are both named {name!r}. Names identify symbols, so rename one.")
        self.note_sign(symbol)
        return Tree("name", value=name)

    def note_sign(self, symbol: sp.Basic) -> None:
        name = plain_name(symbol)
        if symbol.is_extended_real is False and not symbol.is_Matrix:
            raise FormulaError(f"The symbol {name!r} is assumed not to be real, but all symbols must be.")
        sign = 1 if symbol.is_extended_nonnegative else -1 if symbol.is_extended_nonpositive else 0
        if sign and self.signs.setdefault(name, sign) != sign:
            raise FormulaError(f"{name!r} is assumed both positive and negative. Names identify symbols.")

    def _node(self, expression: sp.Basic, index: sp.Symbol | None) -> Tree:
        """The node of a scalar, or of the typical element along `index`."""
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise FormulaError(TOO_DEEP)
        # Hashing recurses, so an expression is looked up by identity until its depth is known to be safe.
        key = (id(expression), index)
        if key not in self._known:
            self._known[key] = (self._translate(expression, index), expression)
        self._depth -= 1
        return self._known[key][0]

    def _translate(self, expression: sp.Basic, index: sp.Symbol | None) -> Tree:
        if isinstance(expression, sp.Indexed | MatrixElement):
            return self._element(expression, index)
        if isinstance(expression, sp.MatrixExpr | sp.Trace):
            return self._matrix_scalar(expression)
        if isinstance(expression, sp.Sum):
            return self._sum(expression, index)
        if isinstance(expression, sp.Derivative) and isinstance(part := expression.expr, sp.re | sp.im | sp.arg):
            # SymPy leaves these in the derivative of Abs(u), unless it knows u to be real.
            real = part.args[0] if isinstance(part, sp.re) else sp.S.Zero
            return self._node(real.diff(*expression.variable_count), index)
        if expression.is_Atom:
            return self._atom(expression)
        if isinstance(expression, sp.Piecewise):
            branches = list(expression.args)
            if branches[-1].expr in (sp.nan, sp.oo):
                branches.pop()
            return Tree("piecewise", *(self._node(part, index) for branch in branches for part in branch.args))
        is_function = isinstance(expression, sp.Function | sp.Max | sp.Min)
        op = expression.rel_op if expression.is_Relational else _OPERATIONS.get(type(expression))
        if isinstance(expression, sp.UnevaluatedExpr):
            op = "+"
        if isinstance(expression, AppliedUndef) or not (op or is_function):
            raise _unsupported(expression)
        args = [self._node(arg, index) for arg in expression.args]
        return Tree(op, *args) if op else Tree("call", *args, value=type(expression).__name__)

    def _atom(self, atom: sp.Basic) -> Tree:
        if atom is sp.true:
            return Tree("true")
        if atom in self._ranges:
            raise FormulaError(f"The index {atom} of a Sum may only select elements. Put weights in an array.")
        if isinstance(atom, sp.Symbol):
            return self._lengths.get(atom) or self.note(atom)
        if atom.is_Rational or atom in (sp.pi, sp.E):
            return Tree("number", value=atom)
        if atom.is_Float and atom._prec <= 53 and sp.Float(float(atom)) == sp.Float(atom, 15):
            return Tree("number", value=exact(float(atom)))
        if atom.is_Float or atom.is_NumberSymbol:
            return Tree("number", value=decimal(str(atom.evalf(40))))
        raise FormulaError(f"A formula must be real and finite, so it cannot hold {atom}.")

    def _sum(self, total: sp.Sum, outer: sp.Symbol | None) -> Tree:
        *inner, (index, first, last) = total.limits
        body = sp.Sum(total.function, *inner) if inner else total.function
        count = last - first + 1
        is_whole = first in (0, 1) and (count.is_Symbol or (count.is_Integer and count > 0))
        if not is_whole or count in self._ranges or index in self._ranges:
            raise FormulaError(f"A Sum must run over whole arrays, from 0 to n - 1 or from 1 to n. {_AS_TEXT}")
        self._ranges[index] = (first, count)
        mixes = outer in body.free_symbols
        terms = [self._summed(term, index, outer) for term in (sp.Add.make_args(body) if mixes else [body])]
        del self._ranges[index]
        return terms[0] if len(terms) == 1 else Tree("+", *terms)

    def _summed(self, term: sp.Expr, index: sp.Symbol, outer: sp.Symbol | None) -> Tree:
        """The sum of a term over `index`, which may be a matrix product along `outer`."""
        if index not in term.free_symbols:
            raise FormulaError(f"A term of a Sum does not depend on {index}. Take it out of the Sum.")
        if outer not in term.free_symbols:
            return Tree("sum", self._node(term, index))
        groups = sp.sift(sp.Mul.make_args(term), lambda f: (index in f.free_symbols, outer in f.free_symbols))
        fixed = [self._node(factor, outer) for factor in groups[False, True] + groups[False, False]]
        vector = self._node(sp.Mul(*groups[True, False]), index)
        if not groups[True, True]:
            return Tree("*", *fixed, Tree("sum", vector))
        entry, *others = groups[True, True]
        base, indices = _base_and_indices(entry)
        if others or indices not in ((outer, index), (index, outer)):
            raise FormulaError(f"Two indices may meet only in a product such as A[i, j]*w[j]. {_AS_TEXT}")
        matrix = self._array(base, indices)
        return Tree("*", *fixed, Tree("@", matrix, vector) if indices[0] == outer else Tree("@", vector, matrix))

    def _element(self, element: sp.Expr, index: sp.Symbol | None) -> Tree:
        base, indices = _base_and_indices(element)
        if isinstance(base, sp.MatrixExpr) and base.shape == (1, 1):
            return self._matrix_scalar(base)
        if indices != (index,):
            raise FormulaError(
                f"The {type(element).__name__} {element} must stand in a Sum over its one plain index. "
                f"For single coordinates, use Symbols such as w1, w2. {_AS_TEXT}"
            )
        return self._array(base, indices)

    def _array(self, base: sp.Basic, indices: tuple[sp.Expr, ...]) -> Tree:
        if not isinstance(base, sp.IndexedBase | sp.MatrixSymbol):
            raise _unsupported(base)
        starts, counts = zip(*(self._ranges[index] for index in indices), strict=True)
        stated = tuple(length for length in base.shape or () if length != 1) or counts
        is_shifted = any(self._starts.setdefault((base.name, k), s) != s for k, s in enumerate(starts))
        if is_shifted or stated != counts:
            raise FormulaError(f"Every Sum must run over the whole of {base.name}, from the same start.")
        return self._sized(base, *counts)

    def _sized(self, array: sp.Basic, *shape: sp.Expr) -> Tree:
        node = self.note(array, *shape)
        for length in shape:
            if length.is_Symbol and plain_name(length) in self._declared:
                raise FormulaError(f"{length} is the length of {array.name}, so it cannot be declared as well.")
        if len(shape) == 1 and shape[0].is_Symbol:
            self._lengths.setdefault(shape[0], Tree("len", node))
        return node

    def _matrix_scalar(self, expression: sp.Expr) -> Tree:
        matrix = expression.arg if isinstance(expression, sp.Trace) else expression
        if matrix.shape != (1, 1):
            raise FormulaError(f"A {type(expression).__name__} must be of a 1 by 1 matrix, like w.T*w. {_AS_TEXT}")
        return self._matrix(matrix)

    def _matrix(self, matrix: sp.Expr) -> Tree:
        """A matrix expression, with rows and columns as vectors and 1 by 1 matrices as scalars."""
        if isinstance(matrix, sp.MatrixSymbol):
            return self._sized(matrix, *(length for length in matrix.shape if length != 1))
        if isinstance(matrix, sp.Transpose):
            return Tree(".T", self._matrix(matrix.arg))
        if isinstance(matrix, sp.MatAdd):
            return Tree("+", *map(self._matrix, matrix.args))
        if not isinstance(matrix, sp.MatMul):
            raise _unsupported(matrix)
        scalar, (first, *others) = matrix.as_coeff_matrices()
        product = self._matrix(first)
        for factor in others:
            if factor.rows == 1 and 1 not in (first.rows, factor.cols):
                raise FormulaError(f"The outer product in the MatMul {matrix} is not supported. {_AS_TEXT}")
            product = Tree("*" if factor.rows == 1 else "@", product, self._matrix(factor))
        return Tree("*", self._node(scalar, None), product)


def _base_and_indices(element: sp.Expr) -> tuple[sp.Basic, tuple[sp.Expr, ...]]:
    if isinstance(element, sp.Indexed):
        return element.base, tuple(element.indices)
    if isinstance(element, MatrixElement):
        axes = zip(element.indices, element.parent.shape, strict=True)
        return element.parent, tuple(index for index, length in axes if length != 1)
    return element, ()


def _unsupported(expression: sp.Basic) -> FormulaError:
    return FormulaError(
        f"SymPy's {type(expression).__name__} is not supported in a formula. "
        "Write it out in elementary functions; .doit() may do that."
    )
