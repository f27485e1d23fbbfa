"""The conjugate on the edge of the gradient's range, against closed forms."""

import numpy as np
import pytest

import flowopt as fo


@pytest.mark.parametrize(
    ("formula", "thetas", "expected"),
    [
        ("exp(w)", [[0], [1]], [0, -1]),
        ("log(cosh(w))", [[1], [-1], [0]], [np.log(2), np.log(2), 0]),
        ("sum(exp(w))", [[0, 1, 2]], [2 * np.log(2) - 3]),
        ("log(1 + exp(x) + exp(y))", [[0, 0.5], [0.5, 0.5], [1, 0]], [-np.log(2), -np.log(2), 0]),
        # These have no closed inverse.
        ("log(1 + exp(w)) + sqrt(1 + w^2) + 5", [[2], [-1]], [-5, -5]),
        ("exp(x) + exp(x + y) + y^2", [[0, 1]], [0.25]),
    ],
)
def test_it_is_the_limit(formula, thetas, expected):
    np.testing.assert_allclose(fo.Potential(formula).conjugate(thetas), expected, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize(("formula", "theta"), [("exp(w)", -1e-20), ("-log(w)", 0), ("-sqrt(w)", 0), ("w - log(w)", 1)])
def test_it_is_refused_where_it_is_infinite(formula, theta):
    with pytest.raises(fo.DomainError, match="outside the range"):
        fo.Potential(formula).conjugate(theta)
