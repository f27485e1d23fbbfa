"""Functions that SymPy writes by itself, and those that are written in others."""

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import flowopt as fo

u, v = sp.symbols("u v")


@pytest.mark.parametrize(
    ("formula", "truth"),
    [
        (sp.real_root(u, 3), lambda t: -mp.cbrt(-t)),
        (sp.real_root(u**2 - 1, 5), lambda t: -mp.root(1 - t**2, 5)),
        (sp.Abs(sp.exp(u)), mp.exp),
        (sp.Abs(sp.exp(sp.sin(u))), lambda t: mp.exp(mp.sin(t))),
        (sp.Abs(sp.exp(sp.sqrt(u + 1))), lambda t: mp.exp(mp.sqrt(t + 1))),
        ((sp.Abs(u) ** 3).diff(u), lambda t: -3 * t**2),
        ("logit(pi/4 + atan(x))", lambda t: mp.log((mp.pi / 4 + mp.atan(t)) / (1 - mp.pi / 4 - mp.atan(t)))),
        ("sqrt(2 - pi/2 - 2*atan(x))", lambda t: mp.sqrt(2 - mp.pi / 2 - 2 * mp.atan(t))),
    ],
)
def test_values_and_slopes(formula, truth):
    objective = fo.Objective(formula)
    assert objective(-0.3) == pytest.approx(float(truth(mp.mpf(-0.3))), rel=1e-13)
    assert objective.gradient(-0.3) == pytest.approx(float(mp.diff(truth, -0.3)), rel=1e-12)


def test_an_imaginary_part_keeps_its_argument_real():
    assert not fo.Objective(u + sp.im(sp.sqrt(u), evaluate=False)).contains(-1)


@pytest.mark.parametrize(
    ("coupling", "slope"),
    [
        ("log(exp(x) + exp(y))", lambda w: np.exp(w) / np.exp(w).sum()),
        ("sqrt(1 + exp(2*x) + exp(2*y))", lambda w: np.exp(2 * w) / np.sqrt(1 + np.exp(2 * w).sum())),
    ],
)
def test_a_search_for_an_inverse_stays_real(coupling, slope):
    w = np.array([0.3, -0.4])
    psi = fo.Potential(f"abs(x)^3 + abs(y)^3 + {coupling}")
    np.testing.assert_allclose(psi.inverse_gradient(3 * w * abs(w) + slope(w)), w, rtol=1e-12)


def test_atan2_in_every_sector_and_on_the_axes():
    points = np.array([(x, y) for x in (-2, -1, -1e-200, 0, 1, 2) for y in (-2, -1, 0, 1e-200, 1, 2)])
    x, y = (points := points[abs(points).max(axis=1) >= 1]).T
    angle = fo.Objective("np.arctan2(y, x)")
    np.testing.assert_allclose(angle(points), np.arctan2(y, x), rtol=1e-15)
    np.testing.assert_allclose(angle.gradient(points), np.c_[-y, x] / np.c_[x**2 + y**2], atol=1e-15)
    np.testing.assert_allclose(angle.hessian(points)[:, 0, 1], (y**2 - x**2) / (x**2 + y**2) ** 2, atol=1e-15)
