"""What must not change `erm`: the origin, the units, and how far out an outlier lies."""

import numpy as np
import pytest
from scipy import optimize

import flowopt as fo
from flowopt.learning import ConvergenceError, NoMinimizerError, erm, online
from flowopt.learning.minimizer import optimality

EUCLID = fo.potentials.euclidean()
ABSOLUTE, WELSCH = "abs(dot(x, w) - y)", "1 - exp(-(w - z)^2)"
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = X @ [0.2, 0.5, 0.3] + 0.2 * RNG.normal(size=60)
NEAR_20 = 20 + 0.3 * RNG.normal(size=40)


def problem(loss, constraint=None, psi=EUCLID, params=None, **data):
    return fo.Problem(psi, fo.Objective(loss, params=params, data=data or None), constraint)


def least_deviations(x, y, total=None, low=None):
    """By linear programming, with the sum of the weights fixed if `total` is given."""
    m, d = x.shape
    rows = np.block([[x, np.eye(m), -np.eye(m)], [np.ones((1, d)), np.zeros((1, 2 * m))]])[: m + (total is not None)]
    costs, target = np.r_[np.zeros(d), np.ones(2 * m)], np.r_[y, total or 0][: len(rows)]
    return optimize.linprog(costs, A_eq=rows, b_eq=target, bounds=[(low, None)] * d + [(0, None)] * 2 * m).x[:d]


@pytest.mark.parametrize("huge", [1e20, 1e37, 1e100])
def test_one_huge_row(huge):
    z = np.r_[np.arange(30), huge]
    assert erm(problem("abs(w - z)", z=z)) == pytest.approx(15, abs=1e-10)
    assert erm(problem("abs(w - z)", z=z[1:])) == pytest.approx(15, abs=1e-8)  # The least of [15, 16].
    assert erm(problem("abs(w - z)", z=z), 0.05) == pytest.approx(13 / 31 / 0.05)
    assert erm(problem("max(0.8*(z - w), 0.2*(w - z))", z=z)) == pytest.approx(24)
    far, near = np.r_[huge, Y[1:]], np.r_[100, Y[1:]]
    np.testing.assert_allclose(erm(problem(ABSOLUTE, x=X, y=far)), least_deviations(X, near), atol=1e-9)
    on_simplex = erm(problem(ABSOLUTE, fo.Simplex(), x=X, y=far))
    np.testing.assert_allclose(on_simplex, least_deviations(X, near, 1, 0), atol=1e-9)


def test_a_huge_constant_and_a_huge_slope():
    np.testing.assert_allclose(erm(problem("abs(x - 3) + abs(x - 4) + abs(x - 9) + (y - 2)^2 + 1e37")), [4, 2])
    for slope in (1e37, 1e170, 1e300):
        linear = problem("dot(x, w)", fo.Box(-1, 1), x=[[slope, 0], [0, 1]])
        np.testing.assert_allclose([erm(linear), online(linear, "btl").w[-1]], -1)


@pytest.mark.parametrize("huge", [1e12, 1e20, 1e40])
def test_a_huge_slope_against_a_bound_hides_no_other(huge):
    for others in np.random.default_rng(3).normal(size=(5, 3)):
        slopes = {"c": np.r_[huge, others]}
        np.testing.assert_allclose(erm(problem("dot(c, w)", fo.Box(0, 1), params=slopes)), slopes["c"] < 0, atol=1e-9)
        top = np.sort(-others)[::-1]
        weights = np.maximum(-others - ((top.cumsum() - 1) / [1, 2, 3]).max(), 0)
        for penalty, expected in [(0, others == others.min()), (1, weights)]:
            w = erm(problem("dot(c, w) + p*sum(w^2)/2", fo.Simplex(), params={**slopes, "p": penalty}))
            np.testing.assert_allclose(w, np.r_[0, expected], atol=1e-7)


def test_leaders_after_a_huge_row_and_far_from_the_origin():
    np.testing.assert_allclose(online(problem("abs(w - z)", z=[1e37, 3, 1, 7, 5, 9]), "ftl").w[3::2, 0], [3, 5])
    far = problem("z*w", fo.Box(1e9, 1e9 + 1), z=[1, -3, 1, 5])
    np.testing.assert_allclose(online(far, "btl").w[:, 0] - 1e9, [0, 1, 1, 0], atol=1e-6)


def by_slope(slope):
    return lambda x, y: optimize.root(lambda w: slope(x @ w - y) @ x, np.linalg.lstsq(x, y)[0], tol=1e-13).x


FITS = {
    "abs(R)": least_deviations,
    "R^2": lambda x, y: np.linalg.lstsq(x, y)[0],
    "R^4": by_slope(lambda r: r**3),
    "where(abs(R) <= 1, R^2/2, abs(R) - 1/2)": by_slope(lambda r: np.clip(r, -1, 1)),
}


@pytest.mark.parametrize("loss", FITS)
def test_shifts_and_scales_change_nothing(loss):
    rng = np.random.default_rng(1)
    formula = f"height*({loss}) + offset".replace("R", "((dot(x, w) - y)/unit)")
    for _ in range(12):
        x = rng.normal(size=(41, rng.integers(1, 5)))
        y = x.sum(axis=1) + rng.normal(size=41)
        shift = rng.normal(size=x.shape[1]) * 10 ** rng.uniform(0, 9)
        units, (unit, height, offset) = 10 ** rng.uniform(-8, 8, x.shape[1]), 10 ** rng.uniform(-12, 12, 3)
        params = {"unit": unit, "height": height, "offset": offset}
        w = erm(problem(formula, params=params, x=unit * x / units, y=unit * (y + x @ shift)))
        np.testing.assert_allclose(w / units - shift, FITS[loss](x, y), atol=1e-6 + 1e-13 * abs(shift).max())


@pytest.mark.parametrize("shift", [1e3, 1e6, 1e9])
def test_a_constraint_and_a_potential_may_be_shifted_too(shift):
    origin = shift * np.array([1, -2, 0.5])
    w = erm(problem(ABSOLUTE, fo.Affine(np.ones(3), 2 + origin.sum()), x=X, y=Y + X @ origin))
    np.testing.assert_allclose(w - origin, least_deviations(X, Y, 2), atol=1e-9 + 1e-13 * shift)
    psi = fo.Potential("(w - c)^2/2", params={"c": shift})
    tied = erm(problem("abs(w - z)", psi=psi, z=shift + np.arange(30)))
    assert tied - shift == pytest.approx(14, abs=1e-9 + 1e-11 * shift)
    mixed = erm(problem("(a - c)^2 + abs(b - z)", params={"c": shift}, z=NEAR_20[1:]))
    np.testing.assert_allclose(mixed, [shift, np.median(NEAR_20[1:])], rtol=1e-10)


def test_a_point_that_is_no_minimizer_is_never_returned(monkeypatch):
    limit_of = optimality.limit_of
    monkeypatch.setattr(optimality, "limit_of", lambda *arguments: limit_of(*arguments) + 0.01)
    for loss in (ABSOLUTE, "(dot(x, w) - y)^2"):
        with pytest.raises(ConvergenceError):
            erm(problem(loss, x=X, y=Y))


@pytest.mark.parametrize("shift", [0, 1e4, -1e9])
@pytest.mark.parametrize("loss", [WELSCH, "min((w - z)^2, 4)", "where(w > z, 1, 0)"])
def test_a_loss_that_is_not_convex_is_refused_wherever_the_data_lie(loss, shift):
    with pytest.raises(ValueError, match=r"not convex.*w0="):
        erm(problem(loss, z=NEAR_20 + shift))


@pytest.mark.parametrize(
    "given",
    [
        lambda: problem("1 - exp(-(dot(x, w) - y)^2)", x=X, y=Y + 1e4),
        lambda: problem("1 - exp(-sum((w - x)^2))", x=X + 50),
        lambda: problem("(x - 1e6)^2 + 3*exp(-(x - 1e6)^2)"),
        lambda: problem("x*y + u^2", fo.Simplex()),
        lambda: fo.Problem(
            "x^2", fo.Objective.from_functions(lambda w: (w @ w - 1) ** 2, lambda w: 4 * w * (w @ w - 1))
        ),
    ],
)
def test_other_objectives_that_are_not_convex(given):
    with pytest.raises(ValueError, match="not convex"):
        erm(given())


def test_convexity_is_that_of_the_penalized_mean_within_the_constraint():
    assert erm(problem("x^3 - x", fo.Box(0, 2))) == pytest.approx(3**-0.5)
    np.testing.assert_allclose(erm(problem("-x*y", fo.Simplex())), 0.5)
    concave = problem("y*dot(x, w) - dot(x, w)^2/2", x=X, y=Y)
    np.testing.assert_allclose(erm(concave, 3), np.linalg.solve(X.T @ X / 60 - 3 * np.eye(3), Y @ X / 60))


@pytest.mark.parametrize("start", [19, 5, 0])
def test_a_start_leads_to_a_local_minimizer(start):
    expected = optimize.brentq(lambda w: (w - NEAR_20) @ np.exp(-((w - NEAR_20) ** 2)), 19, 21)
    assert erm(problem(WELSCH, z=NEAR_20), w0=start) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("x", [[[1, -1, 0], [0, 1, 2]], [[2, 0, -1], [1, 0, 0]]])
def test_an_escape_along_an_equality_is_seen(x):
    """A Poisson rate can tend to 0 for the row that has no events, and stay right for the other."""
    with pytest.raises(NoMinimizerError):
        erm(problem("exp(dot(x, w)) - y*dot(x, w)", fo.Affine(np.ones(3), 1), x=x, y=[0, 3]))


def test_under_an_equality_there_is_a_minimizer_unless_a_linear_program_finds_an_escape():
    rng, escapes = np.random.default_rng(2), 0
    for _ in range(120):
        x, y = rng.normal(size=(3, 3)).round(), rng.integers(0, 3, 3)
        falling, level = x[y == 0], np.vstack([x[y > 0], np.ones(3)])
        limits = np.vstack([falling, -falling]), np.repeat([0, 1], len(falling))
        fall = optimize.linprog(falling.sum(axis=0), *limits, level, np.zeros(len(level)), (None, None)).fun
        poisson = problem("exp(dot(x, w)) - y*dot(x, w)", fo.Affine(np.ones(3), 1), x=x, y=y)
        if fall < -0.5:
            escapes += 1
            with pytest.raises(NoMinimizerError):
                erm(poisson)
        else:
            assert np.ptp(poisson.objective.gradient(erm(poisson))) < 1e-8
    assert escapes > 20


def test_a_plateau_is_no_minimizer():
    with pytest.raises(ConvergenceError, match="plateau"):
        erm(problem(WELSCH, z=NEAR_20), w0=-100)


@pytest.mark.parametrize("constraint", [fo.Simplex(), fo.Affine(np.ones(4), 1)], ids=["simplex", "plane"])
@pytest.mark.parametrize("tiny", [1e-6, 1e-9])
def test_a_slope_that_an_equality_takes_up_hides_no_other(constraint, tiny):
    for centre in np.random.default_rng(4).dirichlet([3] * 4, 4):
        w = erm(problem("sum(w) + a*sum((w - c)^2)/2", constraint, params={"a": tiny, "c": centre}))
        np.testing.assert_allclose(w, centre, rtol=0, atol=1e-15 / tiny)


def test_an_escape_is_seen_while_another_coordinate_tends_to_its_bound():
    """The second row's rate falls along (-1, 0, 0, 1), which changes no other."""
    x, box = (
        [[-1, 1, 2, -1], [1, 0, 1, 0], [2, -2, 1, 2]],
        fo.Box([-np.inf, 0, 0, -np.inf], [np.inf, np.inf, 2, np.inf]),
    )
    with pytest.raises(NoMinimizerError):
        erm(problem("exp(dot(x, w)) - y*dot(x, w)", [fo.Affine(np.ones(4), 1), box], x=x, y=[0, 0, 1]))
