import numpy as np
import pytest
import sympy as sp
from scipy.integrate import DOP853, RK23, RK45

from flowopt.dynamics.names import NAMED
from flowopt.symbolic.series.forests import modified_series, order_of

LEAF = ()


@pytest.mark.parametrize("method", [RK23, RK45, DOP853])
def test_orders_of_scipys_tableaux(method):
    a = np.pad(method.A, [(0, 0), (0, len(method.B) - method.A.shape[1])])
    assert order_of(a, method.B) == method.order


def test_orders_of_the_named_schemes():
    orders = {"mirror_prox": 1, "proximal_point": 1, "natural_gradient": 1, "heun_dual": 2, "rk4_primal": 4}
    assert {name: NAMED[name]().order for name in orders} == orders


def test_the_implicit_midpoint_rule_has_only_even_powers():
    series = modified_series(np.array([[0.5]]), np.array([1.0]), 3, commuting=True)
    # f + h^2 (f'f'f / 12 - f''(f, f) / 24)
    assert series == {(LEAF,): 1, (((LEAF,),),): sp.Rational(1, 12), ((LEAF, LEAF),): -sp.Rational(1, 24)}
