import random

import pytest
import sympy as sp

from flowopt.errors import TooLargeError
from flowopt.symbolic.series.readable import written_in_full

x, y, p = sp.symbols("x y p", real=True)
RADIUS = 1 + x**2 + y**2
ATOMS = [x, y, x - y, sp.sqrt(RADIUS), RADIUS ** sp.Rational(-2, 3), sp.Abs(x) ** (2 * p - 1), sp.sign(x)]
ATOMS += [sp.sqrt(5 - 2 * y**2), sp.exp(x - 2 * y), sp.log(RADIUS), sp.Rational(12345678901234567, 10**16)]


@pytest.mark.parametrize("seed", range(30))
def test_random_definitions_keep_their_values(seed):
    rng, definitions = random.Random(seed), {}
    pool = rng.sample(ATOMS, 4)
    for k in range(6):
        a, b, c, d = (rng.choice(pool) for _ in range(4))
        pool.append(sp.Symbol(f"[{k}]"))
        definitions[pool[-1]] = a * b / (3 + k) - rng.randint(1, 3) * c / (d + k % 2 * 7 * x) + y
    point = {x: sp.Float("-0.731", 40), y: sp.Float("1.113", 40), p: sp.Float("1.37", 40)}
    values = dict(point)
    for symbol, definition in definitions.items():
        values[symbol] = definition.xreplace(values)
    for symbol, written in zip(definitions, written_in_full([*definitions], definitions, [], 20_000), strict=True):
        assert float(written.xreplace(point)) == pytest.approx(float(values[symbol]), rel=1e-9)


def test_factors_cancel():
    a, b = sp.symbols("[0] [1]")
    definitions = {a: x**2 - y**2, b: 1 / (x - y) + y / a}
    assert written_in_full([a * b], definitions, [], 1000) == [x + 2 * y]


def test_a_formula_that_doubles_at_each_line_is_refused():
    symbols = [sp.Symbol(f"[{k}]") for k in range(60)]
    definitions = {new: old**2 + y * old + 1 for new, old in zip(symbols, [x, *symbols], strict=False)}
    with pytest.raises(TooLargeError, match="limit"):
        written_in_full(symbols[-1:], definitions, [], 10_000)
