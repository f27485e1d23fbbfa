import pickle

import mpmath
import numpy as np
import pytest
import scipy.sparse
import sympy as sp

import flowopt as fo
from flowopt.kernels.cache import compilations

ENTROPY = "w*log(w) - w"
HYPERBOLIC = "w*asinh(w/beta) - sqrt(w^2 + beta^2)"


@pytest.mark.parametrize(
    ("formula", "member", "argument", "expected"),
    [
        ("-log(w)", "gradient", 2, -0.5),
        ("abs(w)^3/3 + w^2/2", "gradient", -2, -6),
        ("abs(w)^3/3 + w^2/2", "hessian", -2, 5),
        ("abs(w)^3/3 + w^2/2", "hessian", 0, 1),
        ("abs(w)^3/3 + w^2/2", "inverse_gradient", -6, -2),
        ("w^2/2 + abs(w)", "inverse_gradient", 0.5, 0),
        ("w^2/2 + abs(w)", "inverse_gradient", 3, 2),
        ("loggamma(w)", "gradient", 1, -0.577215664901533),
        ("loggamma(w)", "inverse_gradient", 0, 1.46163214496836),
        ("w^2.37/2.37", "inverse_gradient", 2, 1.65855517542987),
        ("w^4/4", "inverse_gradient", -8, -2),
        ("w^4/4 + w^2/2", "inverse_gradient", -10, -2),
        ("w^4/4 + w^2/2", "inverse_gradient", 1e-12, 1e-12),
        ("abs(w)^1.5/1.5", "inverse_gradient", -2, -4),
        ("-sqrt(1 - w^2)", "inverse_gradient", -0.75, -0.6),
        ("1/w", "inverse_gradient", -4, 0.5),
        (ENTROPY + " + w^2/2", "inverse_gradient", 1000, 993.099169472389),
        ("w*log(w) + (1 - w)*log(1 - w)", "inverse_gradient", 800, 1),
        ("cosh(w)", "inverse_gradient", 1e-12, 1e-12),
        (HYPERBOLIC.replace("beta", "1e-9"), "gradient", -1, -21.416413017506),
        (ENTROPY, "__call__", 0, 0),
        (ENTROPY, "conjugate", 1, np.e),
        ("w^6 + w^2", "conjugate", 8, 6),
        ("100000000000000000000000*w^2", "gradient", 1, 2e23),
    ],
)
def test_known_values(formula, member, argument, expected):
    result = getattr(fo.Potential(formula), member)(argument)
    assert isinstance(result, float)
    assert result == pytest.approx(expected, rel=1e-13, abs=0)


def test_floats_keep_every_bit():
    w = sp.Symbol("w")
    assert fo.Potential((0.1 + 0.2) * w**2).gradient(0.5) == 0.1 + 0.2


def test_softplus_does_not_overflow():
    objective = fo.Objective("log(1 + exp(w))")
    assert (objective(800), objective.gradient(800)) == (800, 1)


@pytest.mark.parametrize("formula", ["w^2/2", ENTROPY])
def test_the_divergence_of_close_points(formula):
    assert fo.Potential(formula).divergence(1 + 2.0**-30, 1) == pytest.approx(2.0**-61, rel=1e-9, abs=0)


@pytest.mark.parametrize("batch", [(), (7,), (2, 3), (0,), (300,)])
def test_shapes_with_constant_entries(batch):
    psi = fo.Potential("x^2/2 + y*log(y) + z^2/2")
    w = np.random.default_rng(0).uniform(1, 2, (*batch, 3))
    hessian = np.zeros((*batch, 3, 3)) + np.eye(3)
    hessian[..., 1, 1] = 1 / w[..., 1]
    np.testing.assert_allclose(psi.hessian(w), hessian, strict=True)
    np.testing.assert_allclose(psi.inverse_gradient(psi.gradient(w)), w, strict=True)
    assert np.shape(psi(w)) == np.shape(psi.contains(w)) == np.shape(psi.divergence(w, [1, 1, 1])) == batch


def test_the_p_norm_at_the_origin():
    psi = fo.potentials.p_norm(1.5)
    assert psi([0, 0]) == 0
    assert psi.gradient([0, 0]).tolist() == [0, 0]
    run = fo.mirror_descent(fo.Problem(psi, "-x - 2*y"), [0, 0], 1, steps=1)
    np.testing.assert_allclose(psi.gradient(run.final), [1, 2])


@pytest.mark.parametrize(
    ("formula", "member", "argument", "message"),
    [
        ("x*log(x) + y*log(y)", "gradient", [1, -1], "y = -1"),
        ("x*log(x) + y*log(y)", "gradient", [0, 1], "x = 0, on the edge"),
        ("sum(w*log(w))", "__call__", [[1, 1], [1, -2]], r"w\[1\] = -2"),
        ("-log(w)", "hessian", -1, "outside"),
        ("-log(w)", "__call__", 0, "edge"),
        ("w^2", "__call__", np.nan, "finite"),
        ("sqrt(1 + w^2)", "inverse_gradient", 1.2, "range"),
        ("-sqrt(w)", "conjugate", 1, "range"),
    ],
)
def test_outside_the_domain(formula, member, argument, message):
    with pytest.raises(fo.DomainError, match=message):
        getattr(fo.Potential(formula), member)(argument)


@pytest.mark.parametrize(
    ("formula", "d", "margin"),
    [
        ("x*log(x) + y*log(y) + (1 - x - y)*log(1 - x - y)", 2, lambda w: 1 - w.sum(axis=1)),
        ("sum(w*log(w)) + (1 - sum(w))*log(1 - sum(w))", 50, lambda w: 1 - w.sum(axis=1)),
        ("-log(1 - x^2 - y^2)", 2, lambda w: 1 - (w**2).sum(axis=1)),
        ("-log(x - 2) - log(5 - x)", 1, lambda w: 5 - w),
        ("-sqrt(2 - 3*x^2) + x^6", 1, lambda w: 2 - 3 * w**2),
    ],
)
def test_rounding_at_an_edge_is_not_outside_the_range(formula, d, margin):
    random = np.random.default_rng(0)
    theta = random.normal(size=(500, d)) + (50 if "*log" in formula else 10 ** random.uniform(18, 20, (500, 1)))
    assert np.abs(margin(fo.Potential(formula).inverse_gradient(theta))).max() < 1e-14


def test_contains_and_a_narrowed_domain():
    assert fo.Potential(ENTROPY).contains([[-1], [0], [1], [np.inf]]).tolist() == [False, True, True, False]
    assert fo.Potential("-log(w)").contains([[0], [1]]).tolist() == [False, True]
    narrow = fo.Potential("w^3", domain=(0, 2))
    assert narrow.contains([[-1], [1], [3]]).tolist() == [False, True, False]
    with pytest.raises(fo.DomainError):
        narrow.inverse_gradient(27)


def test_new_parameters_compile_nothing_and_are_checked():
    def use(problem):
        fo.flow(problem, 1, 1)
        return [fo.run(problem, scheme, 1, 0.1, steps=1).final for scheme in ("mirror_descent", "natural_gradient")]

    problem = fo.Problem(HYPERBOLIC, "lambda*w", params={"beta": 0.1, "lambda": 1})
    use(problem)
    before = compilations()
    md, ngd = use(problem.with_params(beta=2, **{"lambda": -3}))
    assert compilations() == before
    assert (md, ngd) == pytest.approx((2 * np.sinh(np.arcsinh(0.5) + 0.3), 1 + 0.3 * np.sqrt(5)))
    assert problem.params == {"beta": 0.1, "lambda": 1}
    with pytest.raises(ValueError, match="convex"):
        fo.Potential("a*w^2", params={"a": 1}).with_params(a=-1)


@pytest.mark.parametrize("inverse", ["exp(theta)", "exp(t)", ["exp(theta_x)", "exp(theta_y)"], ["exp(x)", "exp(y)"]])
def test_an_inverse_of_ones_own(inverse):
    psi = fo.Potential("x*log(x) - x + y*log(y) - y", inverse_gradient=inverse)
    np.testing.assert_allclose(psi.inverse_gradient([0, 1]), [1, np.e])


def test_a_wrong_inverse_is_refused():
    with pytest.raises(fo.FormulaError):
        fo.Potential("w^4/4", inverse_gradient="abs(theta)^(1/3)")


def test_symbolic_results_are_tidy_and_typeset():
    psi = fo.Potential("x*asinh(x/b) - sqrt(x^2 + b^2)", params={"b": 0.1})
    assert str(psi.symbolic.gradient[0]) == "asinh(x/b)"
    assert str(psi.symbolic.inverse_gradient[0]) == "b*sinh(theta)"
    assert r"b \sinh{\left(\theta \right)}" in psi._repr_latex_()
    assert fo.Potential("w^6 + w^2").symbolic.inverse_gradient is None


def test_the_order_of_variables():
    assert "x2, x10" in repr(fo.Potential("x10^2 + x2^2"))
    problem = fo.Problem(fo.Potential("x^2/2 + y^2/2 + z^2/2", variables="z, y, x"), "x + 2*z")
    assert problem.field([0, 0, 0]).tolist() == [-2, 0, -1]
    with pytest.raises(fo.FormulaError, match="params="):
        fo.Problem("x^2", "a*x")


A = np.random.default_rng(3).normal(size=(9, 3))
Q = A.T @ A
CATALOGUE = {
    "euclidean": ((), lambda w: sum(x**2 for x in w) / 2),
    "mahalanobis": ((Q,), lambda w: w @ Q @ w / 2),
    "p_norm": ((1.5,), lambda w: sum(abs(x) ** 1.5 for x in w) ** (4 / mpmath.mpf(3))),
    "entropy": ((), lambda w: sum(x * mpmath.log(x) - x for x in w)),
    "burg": ((), lambda w: -sum(map(mpmath.log, w))),
    "fermi_dirac": ((), lambda w: sum(x * mpmath.log(x) + (1 - x) * mpmath.log(1 - x) for x in w)),
    "hyperbolic": ((0.25,), lambda w: sum(x * mpmath.asinh(4 * x) - mpmath.hypot(x, 0.25) for x in w)),
    "tsallis": ((0.5,), lambda w: sum(2 * (x - mpmath.sqrt(x)) for x in w)),
    "hellinger": ((), lambda w: -sum(mpmath.sqrt(1 - x**2) for x in w)),
    "log_barrier": ((A, np.full(9, 5.0)), lambda w: -sum(map(mpmath.log, 5 - A @ w))),
}


def check_against_mpmath(psi, value, w, base):
    """The value, its derivatives, the round trip, Fenchel-Young and the divergence, at one point."""
    d = len(w)
    with mpmath.workdps(40):

        def derivative(point, *axes):
            return mpmath.diff(lambda *x: value(np.array(x)), tuple(point), [axes.count(i) for i in range(d)])

        exact, exact_base = (np.array([mpmath.mpf(x) for x in point]) for point in (w, base))
        gradient = np.array([derivative(exact, i) for i in range(d)])
        hessian = [[float(derivative(exact, i, j)) for j in range(d)] for i in range(d)]
        divergence = value(exact_base) - value(exact) - gradient @ (exact_base - exact)
        theta = gradient.astype(float)
        assert psi(w) == pytest.approx(float(value(exact)), rel=1e-11, abs=1e-13)
        np.testing.assert_allclose(psi.gradient(w), theta, rtol=1e-11, atol=1e-13)
        np.testing.assert_allclose(psi.hessian(w), hessian, rtol=1e-10, atol=1e-13)
        np.testing.assert_allclose(psi.inverse_gradient(theta), w, rtol=1e-10)
        assert psi.conjugate(theta) == pytest.approx(float(gradient @ exact - value(exact)), rel=1e-10, abs=1e-12)
        assert psi.divergence(base, w) == pytest.approx(float(divergence), rel=1e-10)
        assert divergence > 0
    return np.array(hessian)


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_catalogue(name):
    arguments, value = CATALOGUE[name]
    psi = pickle.loads(pickle.dumps(getattr(fo.potentials, name)(*arguments)))
    w = np.array([0.2, 0.5, 0.7])
    hessian = check_against_mpmath(psi, value, w, w[::-1])
    problem = fo.Problem(psi, "x + 2*y - z")
    np.testing.assert_allclose(problem.field([w] * 9), [-np.linalg.solve(hessian, [1, 2, -1])] * 9, rtol=1e-10)
    assert "w" in repr(psi)
    assert psi._repr_latex_().startswith("$")


ATOMS = {
    "({})^2": lambda u: u**2,
    "({})^4": lambda u: u**4,
    "exp({})": mpmath.exp,
    "cosh({})": mpmath.cosh,
    "-log({})": lambda u: -mpmath.log(u),
    "({0})*log({0})": lambda u: u * mpmath.log(u),
    "-sqrt({})": lambda u: -mpmath.sqrt(u),
    "1/({})": lambda u: 1 / u,
    "({})^1.7": lambda u: u ** mpmath.mpf("1.7"),
    "log(1 + exp({}))": lambda u: mpmath.log1p(mpmath.exp(u)),
    "sqrt(1 + ({})^2)": lambda u: mpmath.hypot(1, u),
}


@pytest.mark.parametrize("seed", range(12))
def test_random_convex_potentials(seed):
    random = np.random.default_rng(seed)
    d = 1 + seed % 3
    # One term for each variable, and then up to two more on any of them or on all.
    directions = [*np.eye(d), *random.integers(0, 3, (seed % 4 // 2 + seed % 2, d))]
    terms = [
        (random.choice(list(ATOMS)), random.integers(1, 9) / 4, direction, random.integers(1, 9) / 4)
        for direction in directions
    ]
    forms = [" + ".join(map("{}*{}".format, direction, "xyz")) + f" + {shift}" for _, _, direction, shift in terms]
    formula = " + ".join(f"{scale}*({atom.format(form)})" for (atom, scale, *_), form in zip(terms, forms, strict=True))

    def value(w):
        return sum(scale * ATOMS[atom](direction @ w + shift) for atom, scale, direction, shift in terms)

    check_against_mpmath(fo.Potential(formula), value, *random.uniform(0.1, 1, (2, d)))


@pytest.mark.parametrize("d", [5, 3000])
def test_a_sparse_quadratic_form(d):
    matrix = scipy.sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(d, d))
    w = np.random.default_rng(0).normal(size=d)
    np.testing.assert_allclose(fo.potentials.mahalanobis(matrix).inverse_gradient(matrix @ w), w, atol=1e-12)


def test_a_diagonal_plus_a_thin_matrix_in_many_coordinates():
    random = np.random.default_rng(0)
    thin, w = random.normal(size=(3, 20_000)) / 100, random.uniform(0.5, 2, 20_000)
    psi = fo.Potential("sum(w*log(w) - w) + sum((A @ w)^2)/2", params={"A": thin})
    np.testing.assert_allclose(psi.inverse_gradient(np.log(w) + thin.T @ (thin @ w)), w, rtol=1e-10)
