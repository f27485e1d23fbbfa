"""`erm` against scikit-learn, linear programming, SLSQP and closed forms."""

import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn import datasets, linear_model, svm

import flowopt as fo
from flowopt.learning import ConvergenceError, NoMinimizerError, erm, stability
from flowopt.learning.minimizer.newton import Hessian

SQUARED, ABSOLUTE = "(dot(x, w) - y)^2/2", "abs(dot(x, w) - y)"
LOGISTIC, HINGE = "log(1 + exp(-y*dot(x, w)))", "max(0, 1 - y*dot(x, w))"
EUCLID, ENTROPY, PLANE = fo.potentials.euclidean(), fo.potentials.entropy(), "x^2/2 + y^2/2"

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 5))
Y = X @ [1, -1, 2, 0.1, -3] + RNG.normal(size=120)
WIDE, TARGET = RNG.normal(size=(8, 20)), RNG.normal(size=8)


def fitting(loss, x=X, y=Y, psi=EUCLID, constraint=None):
    return fo.Problem(psi, fo.Objective(loss, data={"x": x, "y": y}), constraint)


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def quantile_fit(x, y, level=0.5):
    model = linear_model.QuantileRegressor(quantile=level, alpha=0, fit_intercept=False)
    return model.fit(x, y).coef_


@pytest.fixture(scope="module")
def cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return x, 2.0 * y - 1


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_array])
def test_logistic_and_ridge_match_scikit_learn_on_raw_features(cancer, as_matrix):
    x, y = cancer
    logistic = linear_model.LogisticRegression(C=100 / len(y), fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    w = erm(fitting(LOGISTIC, as_matrix(x), y), 0.01)
    assert (w.shape, w.dtype) == ((30,), np.float64)
    close(w, logistic.fit(x, y).coef_[0])
    ridge = linear_model.Ridge(0.01 * len(y), fit_intercept=False, solver="svd")
    close(erm(fitting(SQUARED, as_matrix(x), y), 0.01), ridge.fit(x, y).coef_)


def test_hinge_matches_the_linear_svm(cancer):
    x, y = cancer
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    model = svm.LinearSVC(C=100 / len(y), loss="hinge", fit_intercept=False, tol=1e-9, max_iter=10**6)
    problem = fitting(HINGE, x, y)
    ours, theirs = (problem.objective(w) + 0.005 * w @ w for w in (erm(problem, 0.01), model.fit(x, y).coef_[0]))
    assert theirs - 1e-8 < ours < theirs + 1e-13


def test_pinball_written_with_branches_matches_linear_programming():
    loss = "where(y > dot(x, w), 0.9*(y - dot(x, w)), 0.1*(dot(x, w) - y))"
    close(erm(fitting(loss)), quantile_fit(X, Y, 0.9))


def test_epsilon_insensitive_matches_the_linear_svr():
    model = svm.LinearSVR(C=10 / len(Y), epsilon=0.5, fit_intercept=False, tol=1e-11, max_iter=10**6)
    close(erm(fitting("max(0, abs(dot(x, w) - y) - 0.5)"), 0.1), model.fit(X, Y).coef_, 1e-7)


def test_lasso_has_exact_zeros():
    expected = linear_model.Lasso(0.2, fit_intercept=False, tol=1e-15, max_iter=10**6).fit(WIDE, TARGET).coef_
    w = erm(fitting(SQUARED + " + 0.2*sum(abs(w))", WIDE, TARGET))
    close(w, expected)
    assert ((w == 0) == (expected == 0)).all()


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_do_not_matter(unit):
    units = 10.0 ** np.array([-8, -3, 0, 4, 8])
    close(erm(fitting(SQUARED, X * units, Y * unit)) * units / unit, np.linalg.lstsq(X, Y)[0])
    close(erm(fitting(ABSOLUTE, X * units, Y * unit)) * units / unit, quantile_fit(X, Y))


def test_gross_outliers_cost_the_median_fit_no_digits():
    far, near = (np.r_[size * np.array([1, -1, 1]), Y[3:]] for size in (1e12, 100))
    close(erm(fitting(ABSOLUTE, y=far)), quantile_fit(X, near))


def test_collinear_features_are_not_taken_for_an_escape():
    x = np.vander(np.linspace(0, 1, len(Y)), 9)
    close(erm(fitting(SQUARED, x)), np.linalg.lstsq(x, Y)[0], 1e-7)


@pytest.mark.parametrize(("loss", "penalty"), [(SQUARED, 0), (SQUARED, 1e-18), (ABSOLUTE, 0)])
def test_ties_go_to_the_least_norm(loss, penalty):
    close(erm(fitting(loss, WIDE, TARGET), penalty), np.linalg.pinv(WIDE) @ TARGET)


def test_ties_go_to_the_least_psi():
    close(erm(fo.Problem(ENTROPY, "(x + 2*y - 1)^2/2")), [0.5, 0.25])
    close(erm(fo.Problem("a*log(a) + b*log(b/3) + c*log(c)", "c", fo.Simplex())), [0.25, 0.75, 0])
    # With no penalty, the hinge loss on separable data gives the widest margin.
    close(erm(fitting(HINGE, [[2.0, 0], [0, -4], [5, 5]], [1, -1, 1])), [0.5, 0.25])


@pytest.mark.parametrize("unit", [1, 1e8])
def test_a_minimizer_on_the_edge_of_the_domain(unit):
    expected = optimize.nnls(X, Y)[0]
    w = erm(fitting(SQUARED, X * unit, psi=ENTROPY)) * unit
    close(w, expected)
    assert ((w == 0) == (expected == 0)).all()


def test_tiny_weights_keep_their_digits():
    problem = fitting(SQUARED, psi=ENTROPY)
    w = erm(problem, 0.02)
    assert 0 < w.min() < 1e-30
    close(problem.objective.gradient(w), -0.02 * np.log(w))


ROWS = RNG.normal(size=(2, 5))
SETS = {
    "simplex": (fo.Simplex(), (0, None), {"type": "eq", "fun": lambda w: w.sum() - 1}),
    "box": (fo.Box(0.1, 0.5), (0.1, 0.5), ()),
    "ball": (fo.Ball(1), (None, None), {"type": "ineq", "fun": lambda w: 1 - w @ w}),
    "ball3": (fo.Ball(1, 3), (None, None), {"type": "ineq", "fun": lambda w: 1 - (abs(w) ** 3).sum()}),
    "sublevel": (fo.Sublevel(2), (None, None), {"type": "ineq", "fun": lambda w: 4 - w @ w}),
    "polytope": (
        [fo.Affine(ROWS, ROWS.mean(axis=1)), fo.Box(0, 0.6)],
        (0, 0.6),
        {"type": "eq", "fun": lambda w: ROWS @ (w - 0.2)},
    ),
}


@pytest.mark.parametrize("penalty", [0, 0.3])
@pytest.mark.parametrize("name", SETS)
def test_constraints_match_slsqp(name, penalty):
    constraint, ends, condition = SETS[name]
    expected = optimize.minimize(
        lambda w: np.mean((X @ w - Y) ** 2) / 2 + penalty * w @ w / 2,
        np.full(5, 0.2),
        jac=lambda w: (X @ w - Y) @ X / len(Y) + penalty * w,
        method="SLSQP",
        bounds=[ends] * 5,
        constraints=condition,
        tol=1e-15,
    )
    close(erm(fitting(SQUARED, constraint=constraint), penalty), expected.x, 1e-6)


def test_the_l1_ball_gives_the_lasso():
    lasso = linear_model.Lasso(0.5, fit_intercept=False, tol=1e-15).fit(X, Y).coef_
    close(erm(fitting(SQUARED, constraint=fo.Ball(abs(lasso).sum(), 1))), lasso)


def test_degenerate_linear_programs_match_highs():
    rng, unbounded = np.random.default_rng(1), 0
    for trial in range(30):
        d, high = rng.integers(3, 15), [1, np.inf][trial % 2]
        a = rng.integers(-1, 2, (rng.integers(1, d), d))
        b, c = a @ rng.integers(0, 2, d), rng.integers(-2, 4, d)
        expected = optimize.linprog(c, A_eq=a, b_eq=b, bounds=(0, high))
        problem = fo.Problem(EUCLID, "dot(c, w)", [fo.Affine(a, b), fo.Box(0, high)], params={"c": c})
        if expected.status == 3:
            unbounded += 1
            with pytest.raises(NoMinimizerError):
                erm(problem)
        else:
            w = erm(problem)
            assert c @ w == pytest.approx(expected.fun, abs=1e-9)
            assert abs(a @ w - b).max() < 1e-10
            assert w @ w <= expected.x @ expected.x + 1e-7
    assert 0 < unbounded < 15


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("Piecewise((x - 1, x > 1), (-1 - x, x < -1), (0, True)) + (x - 1.2)^2 + y^2", [1, 0]),
        ("sqrt((x - 1)^2 + (y - 2)^2) + x/2", [1, 2]),
        ("-min(x, y, 3 - x - y)", [1, 1]),
        ("-log(-x) - x + (y - 1)^2", [-1, 1]),
    ],
)
def test_closed_forms_without_data(formula, expected):
    close(erm(fo.Problem(PLANE, formula)), expected)


def test_an_objective_of_functions():
    objective = fo.Objective.from_functions(lambda w: (w - 3) @ (w - 3) / 2, lambda w: w - 3)
    close(erm(fo.Problem(PLANE, objective), 2), [1, 1])


def test_more_coordinates_than_a_dense_matrix_allows():
    x = sparse.random_array((300, 4000), density=0.005, rng=0, format="csr")
    y = np.resize([1.0, -1.0, 1.0], 300)
    model = svm.LinearSVC(C=1000 / 300, loss="hinge", fit_intercept=False, tol=1e-11, max_iter=10**6)
    close(erm(fitting(HINGE, x, y), 1e-3), model.fit(x.toarray(), y).coef_[0], 1e-7)


def test_separable_data_have_no_logistic_minimizer():
    labels = np.sign(Y + 3 * np.resize([1, -1], len(Y)))
    telling = np.arange(len(Y)) == 0
    for x, y in [(X, np.sign(X.sum(axis=1))), (np.c_[X, telling], labels)]:
        with pytest.raises(NoMinimizerError, match="penalty above 0"):
            erm(fitting(LOGISTIC, x, y))
        problem = fitting(LOGISTIC, x, y)
        w = erm(problem, 1e-6)
        close(problem.objective.gradient(w), -1e-6 * w, 1e-7)
    w = erm(fitting(LOGISTIC, X, np.sign(X.sum(axis=1)), constraint=fo.Ball(30)))
    assert np.linalg.norm(w) == pytest.approx(30)


def test_a_kink_that_cannot_be_rounded_is_an_error():
    objective = fo.Objective.from_functions(
        lambda w: 3 * abs(w.sum() - 1) + w @ ([1, 2] * w), lambda w: 3 * np.sign(w.sum() - 1) + [2, 4] * w
    )
    with pytest.raises(ConvergenceError, match="abs, max or min"):
        erm(fo.Problem(PLANE, objective))


def test_an_objective_that_is_not_convex_needs_a_start():
    problem = fo.Problem(PLANE, "(x^2 - 1)^2 + y^2")
    with pytest.raises(ValueError, match=r"not convex.*w0="):
        erm(problem)
    close(erm(problem, w0=[-3, 1]), [-1, 0])
    close(abs(erm(problem, w0=[0, 0])), [1, 0])  # It leaves the saddle.


@pytest.mark.parametrize("penalty", [-1, np.nan, np.inf, [1, 2], "1"])
def test_a_bad_penalty(penalty):
    with pytest.raises(ValueError, match="penalty must be"):
        erm(fitting(SQUARED), penalty)


def test_problems_that_learning_cannot_take():
    with pytest.raises(ValueError, match="dimension"):
        erm(fo.Problem(EUCLID, "sum((w - 1)^2)"))
    with pytest.raises(TypeError, match="Potential"):
        erm(fo.Problem(fo.Metric([["1 + x^2"]]), "x^2"))
    with pytest.raises(ValueError, match="no rows"):
        stability(fo.Problem(PLANE, "x^2"), 1)


def test_stability_of_ridge_regression_has_a_closed_form():
    m = len(Y)

    def ridge(x, y):
        return np.linalg.solve(x.T @ x / len(y) + 0.3 * np.eye(5), y @ x / len(y))

    held_out = np.array([X[i] @ ridge(np.delete(X, i, 0), np.delete(Y, i)) for i in range(m)])
    expected = np.mean((held_out - Y) ** 2 - (X @ ridge(X, Y) - Y) ** 2) / 2
    assert stability(fitting(SQUARED), 0.3) == pytest.approx(expected, rel=1e-9)


def test_leaving_a_row_out_takes_few_newton_steps(monkeypatch):
    steps, step = [], Hessian.step
    monkeypatch.setattr(Hessian, "step", lambda *arguments: steps.append(1) or step(*arguments))
    stability(fitting(SQUARED), 0.3)
    assert len(steps) <= 3.2 * len(Y)
