import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigh, null_space

import flowopt as fo

EUCLID, ENTROPY = fo.potentials.euclidean(), fo.potentials.entropy()
K = np.array([[2, 0.5, 0], [0.5, 1, 0.3], [0, 0.3, 1.5]])
CENTRE, THIRDS = np.array([0.5, 0.3, 0.2]), np.ones(3) / 3
COUPLED = "sum(w^2)/2 + sum(w)^4"
FIRST_ORDER = ["mirror_descent", "natural_gradient", "mirror_prox"]


def quadratic(geometry, c, constraint=None, matrix=K):
    return fo.Problem(geometry, "dot(w - c, K @ (w - c))/2", constraint, params={"K": matrix, "c": c})


def metric():
    return fo.Metric([["1 + y^2", "z/2", 0], ["z/2", "2 + z^2", 0], [0, 0, "1 + x^2"]])


# By name: a problem, a start, and the schemes to try.
CASES = {
    "interior": lambda: (quadratic(ENTROPY, CENTRE), THIRDS, [*FIRST_ORDER, "heun_dual", "rk4_primal"]),
    "simplex": lambda: (quadratic(ENTROPY, CENTRE, fo.Simplex()), THIRDS, [*FIRST_ORDER, "rk4_dual"]),
    "edge": lambda: (quadratic(ENTROPY, [0.9, 1.2, -0.9], fo.Simplex()), THIRDS, [*FIRST_ORDER, "rk4_primal"]),
    "face": lambda: (quadratic(EUCLID, [2, 0.3, 0.2], fo.Box(-1, 1)), THIRDS, [*FIRST_ORDER, "dual_averaging"]),
    "coupled face": lambda: (quadratic(COUPLED, [2, 0.3, 0.2], fo.Box(-1, 1)), THIRDS, FIRST_ORDER[:2]),
    "ball": lambda: (quadratic(EUCLID, [0.9, 0.6, 0.5], fo.Ball(1)), THIRDS, FIRST_ORDER),
    "diamond": lambda: (quadratic(EUCLID, [0.9, 1.2, 0], fo.Ball(1, p=1)), THIRDS / 2, FIRST_ORDER),
    "metric": lambda: (quadratic(metric(), CENTRE), THIRDS, [*FIRST_ORDER[:2], "heun_primal"]),
    "steepest": lambda: (
        quadratic(ENTROPY, CENTRE),
        THIRDS,
        [fo.SteepestDescent(np.diag([1, 2, 3])), fo.SteepestDescent(delta="(x - x_old)^2/x_old")],
    ),
}


@pytest.mark.filterwarnings("ignore::flowopt.RunWarning")
@pytest.mark.parametrize("case", CASES)
def test_runs_converge_just_below_and_not_just_above(case):
    problem, w0, schemes = CASES[case]()
    minimizer = fo.mirror_descent(problem, w0, 0.2, steps=8000, save="last").final
    near = minimizer + 1e-5 * (w0 - minimizer)
    for scheme in schemes:
        step = fo.critical_step(problem, scheme, minimizer)
        assert fo.critical_step(problem, scheme, minimizer.round(3)) == pytest.approx(step, rel=1e-7)
        final = fo.run(problem, scheme, near, [0.99 * step, 1.01 * step], steps=2000, save="last").final
        below, above = np.abs(final - minimizer).max(axis=1)
        assert below < 1e-9, scheme
        assert not above < 1e-5, scheme


def test_the_simplex_allows_a_longer_step():
    free, held = (quadratic(ENTROPY, CENTRE, constraint, np.eye(3)) for constraint in (None, fo.Simplex()))
    assert fo.critical_step(free, "mirror_descent", CENTRE) == pytest.approx(4, rel=1e-12)
    assert fo.critical_step(held, "mirror_descent", CENTRE) == pytest.approx(5.153, abs=5e-4)


@pytest.mark.parametrize("typed", [0.333, 0.334])
def test_a_rounded_minimizer_may_miss_the_constraint(typed):
    problem = fo.Problem(ENTROPY, "sum(w^2)/2", fo.Simplex())
    assert fo.critical_step(problem, "natural_gradient", [typed] * 3) == pytest.approx(6, rel=1e-9)


@pytest.mark.parametrize(
    ("scheme", "interval"),
    [
        ("midpoint_dual", 2),
        ("rk4_primal", 2.785293563405282),
        ("mirror_prox", 1),
        ("proximal_point", np.inf),
        (fo.RungeKutta(([[0, 0, 0], [0.5, 0, 0], [-1, 2, 0]], [1 / 6, 2 / 3, 1 / 6])), 2.512745326618329),
        # Chebyshev's polynomial touches -1 on the way.
        (fo.RungeKutta(([[0, 0], [0.25, 0]], [0.5, 0.5])), 8),
    ],
)
def test_real_stability_intervals(scheme, interval):
    assert fo.critical_step(fo.Problem("w^2/2", "w^2/2"), scheme, 0) == pytest.approx(interval, rel=1e-12)


def test_against_a_dense_eigenproblem_under_equalities():
    random = np.random.default_rng(0)
    root, rows, w = random.standard_normal((30, 30)), random.standard_normal((4, 30)), random.random(30) ** 8
    problem = quadratic(ENTROPY, w, fo.Affine(rows, rows @ w), root @ root.T)
    basis = np.sqrt(w)[:, None] * null_space(rows * np.sqrt(w))
    largest = eigh(basis.T @ root @ root.T @ basis, eigvals_only=True)[-1]
    assert fo.critical_step(problem, "natural_gradient", w) == pytest.approx(2 / largest, rel=1e-10)


def test_a_batch_of_minimizers_of_underdetermined_least_squares():
    problem = fo.Problem(ENTROPY, "(x + 2*y - 1)^2/2")
    found = fo.critical_step(problem, "mirror_descent", [[0.5, 0.25], [0.2, 0.4], [1, 0]])
    assert_allclose(found, [2 / 1.5, 2 / 1.8, 2], rtol=1e-12)


def test_a_hundred_thousand_coordinates():
    c = np.linspace(1, 2, 100_000)
    c[7] = 2.5
    problem = fo.Problem(ENTROPY, "sum((w - c)^2)/2", params={"c": c})
    assert fo.critical_step(problem, "mirror_descent", c) == pytest.approx(0.8, rel=1e-9)


def test_vertices_edges_and_singular_metrics():
    vertex = fo.Problem(ENTROPY, "dot(c, w)", fo.Simplex(), params={"c": [1, 2, 5]})
    assert fo.critical_step(vertex, "mirror_descent", [1, 0, 0]) == np.inf
    assert fo.critical_step(vertex, "natural_gradient", [1, 0, 0]) == pytest.approx(1 / 4)
    assert fo.critical_step(fo.Problem(fo.potentials.fermi_dirac(), "-2*w"), "natural_gradient", 1) == pytest.approx(
        0.5
    )
    assert fo.critical_step(fo.Problem("-log(w)", "w"), "natural_gradient", 0) == np.inf
    assert fo.critical_step(fo.Problem("w^4/4", "w^2/2"), "mirror_descent", 0) == 0
    assert fo.critical_step(fo.Problem(fo.Potential("w^2", domain=(0, None)), "w"), "mirror_descent", 0) == 0
    ball = quadratic(EUCLID, [0.9, 0.6, 0.5], fo.Ball(1), np.eye(3))
    assert fo.critical_step(ball, "dual_averaging", [0.755, 0.504, 0.420]) == np.inf


def test_a_vertex_whose_multipliers_are_not_unique():
    flows = [fo.Affine([[1, 1, 1]], [1]), fo.Box(0, 1)]
    for c in ([3, 0, 0], [4.5, 2.5, 2.5], [-1, -3, -4]):
        assert fo.critical_step(quadratic(EUCLID, c, flows, np.eye(3)), "mirror_descent", [1, 0, 0]) == np.inf


def test_rounded_minimizers_at_the_origin_and_on_a_metrics_edge():
    assert fo.critical_step(fo.Problem("w^2/2", "w^2"), "mirror_descent", 1e-4) == pytest.approx(1)
    inverse = fo.Metric([["1/x", 0], [0, "1/y"]], domain=(0, None))
    problem = fo.Problem(inverse, "(x - 1/3)^2 + 2*y")
    assert fo.critical_step(problem, "natural_gradient", [0.333, 0]) == pytest.approx(0.5)
    assert fo.critical_step(problem, "mirror_descent", [0.333, 0]) == pytest.approx(3)


@pytest.mark.parametrize(
    ("problem", "scheme", "point", "message"),
    [
        (lambda: quadratic(ENTROPY, CENTRE), "mirror_descent", [0.55, 0.3, 0.2], r"residual.*\[0\.1 "),
        (lambda: quadratic(ENTROPY, CENTRE), "proximal_point", [0, 0, 0], "not a minimizer"),
        (lambda: quadratic(ENTROPY, CENTRE), "mirror_descent", [0.5, np.nan, 0.2], "finite"),
        (lambda: quadratic(ENTROPY, CENTRE), "mirror_descent", [-0.5, 0.3, 0.2], "outside"),
        (lambda: quadratic(ENTROPY, 2 * CENTRE, fo.Simplex()), "mirror_descent", 2 * CENTRE, "outside the constraint"),
        (lambda: quadratic(EUCLID, CENTRE, matrix=np.diag([1, -1, 1])), "mirror_descent", CENTRE, "saddle"),
        (lambda: fo.Problem("w^2/2", "abs(w) + 0.3*w"), "mirror_descent", 0, "kink"),
        (lambda: quadratic(EUCLID, CENTRE), fo.SteepestDescent(1), CENTRE, "no derivative"),
        (lambda: quadratic(metric(), CENTRE), "mirror_prox", CENTRE, "Metric"),
    ],
)
def test_what_has_no_critical_step(problem, scheme, point, message):
    with pytest.raises(ValueError, match=message):
        fo.critical_step(problem(), scheme, point)


HEAVY_BALL = fo.schemes.heavy_ball(0.5)
NATURAL_MOMENTUM = fo.Scheme("v = v/2 - step*solve(w, grad(w)); w = w + v", state={"v": 0})
PLAIN = fo.Scheme("w = w - step*grad(w)")
IN_THETA = [HEAVY_BALL, fo.schemes.nesterov(0.5), "optimistic"]
ADAM = fo.schemes.adam(0.5, 0.9, eps=1)
RULES = {
    "interior": [*IN_THETA, ADAM, NATURAL_MOMENTUM, PLAIN],
    "simplex": [HEAVY_BALL, NATURAL_MOMENTUM, PLAIN],
    "edge": [HEAVY_BALL, ADAM],
    "face": [*IN_THETA, ADAM],
    "coupled face": [HEAVY_BALL, NATURAL_MOMENTUM],
    "ball": [*IN_THETA, PLAIN],
    "diamond": [HEAVY_BALL, ADAM],
    "metric": [NATURAL_MOMENTUM],
}


@pytest.mark.filterwarnings("ignore::flowopt.RunWarning")
@pytest.mark.parametrize("case", RULES)
def test_rules_converge_just_below_and_not_just_above(case):
    problem, w0, _ = CASES[case]()
    minimizer = fo.mirror_descent(problem, w0, 0.2, steps=8000, save="last").final
    for rule in RULES[case]:
        step = fo.critical_step(problem, rule, minimizer.round(3))
        near = minimizer + 1e-5 * (w0 - minimizer)
        final = fo.run(problem, rule, near, [0.99 * step, 1.01 * step], steps=4000, save="last").final
        below, above = np.abs(final - minimizer).max(axis=1)
        assert below < 1e-9, rule
        assert not above < 1e-5, rule


@pytest.mark.parametrize("case", [name for name in CASES if name != "steepest"])
def test_a_typed_copy_has_the_critical_step_of_the_built_in_scheme(case):
    problem, w0, names = CASES[case]()
    minimizer = fo.mirror_descent(problem, w0, 0.2, steps=8000, save="last").final
    copies = {
        "mirror_descent": fo.Scheme("g = grad(w); theta = theta - step*g"),
        "natural_gradient": fo.Scheme("g = grad(w); w = w - step*solve(w, g)"),
        "mirror_prox": fo.Scheme("u = primal(theta - step*grad(w)); theta = theta - step*grad(u)"),
        "dual_averaging": fo.Scheme("z = z - step*grad(w); theta = z", state={"z": "theta"}),
    }
    for name in names[case == "metric" :]:
        typed = copies.get(name) or fo.Scheme(str(fo.RungeKutta(*name.split("_"))))
        if case == "edge" and name in ("natural_gradient", "rk4_primal"):
            with pytest.raises(ValueError, match="crosses that edge"):
                fo.critical_step(problem, typed, minimizer)
        else:
            expected = fo.critical_step(problem, name, minimizer)
            assert fo.critical_step(problem, typed, minimizer) == pytest.approx(expected, rel=1e-9), name


@pytest.mark.parametrize("d", [3, 3000])
def test_published_limits_of_momentum(d):
    c = np.append(np.linspace(1, 2, d - 1), 2.5)
    problem = fo.Problem(ENTROPY, "sum((w - c)^2)/2", params={"c": c})
    clipped = fo.Scheme("g = grad(w); theta -= step*g*min(1, 1/norm(g)); s += norm(g)/k", state={"s": 0})
    limits = {"heavy_ball": 3.8, "nesterov": 3.8 / 2.8, "optimistic": 2 / 3, "adam": 38e-8, clipped: 2, PLAIN: 5}
    for scheme, limit in limits.items():
        assert fo.critical_step(problem, scheme, c) == pytest.approx(limit / 2.5, rel=1e-9), scheme


def test_momentum_along_constraints_in_many_coordinates():
    c = np.append(np.ones(199), 3) / 202
    simplex = fo.Problem(ENTROPY, "sum((w - c)^2)/2 + sum(w)", fo.Simplex(), params={"c": c})
    largest = np.linalg.eigvalsh(np.diag(c) - np.outer(c, c))[-1]
    assert fo.critical_step(simplex, HEAVY_BALL, c) == pytest.approx(3 / largest, rel=1e-9)
    box = fo.Problem(EUCLID, "sum(a*(w - 150*c)^2)/2", fo.Box(0, 1), params={"c": c, "a": np.arange(1.0, 201)})
    assert fo.critical_step(box, ADAM, np.minimum(150 * c, 1)) == pytest.approx(6 / 199, rel=1e-9)


def test_rules_that_mix_the_eigenvectors():
    root = np.random.default_rng(0).standard_normal((60, 60))
    matrix, c = root @ root.T, np.linspace(1, 2, 60)
    for rule, product in [
        (fo.Scheme("theta -= step*b*grad(w)", params={"b": c}), c[:, None] ** 2 * matrix),
        (fo.Scheme("w -= step*solve(w, solve(w, grad(w)))"), c[:, None] ** 2 * matrix),
        (fo.Scheme("g = grad(w); w -= step*(g + sum(g))"), (np.eye(60) + 1) @ matrix),
    ]:
        expected = 2 / np.linalg.eigvals(product).real.max()
        assert fo.critical_step(quadratic(ENTROPY, c, matrix=matrix), rule, c) == pytest.approx(expected, rel=1e-8)
    with pytest.raises(ValueError, match="at most 512"):
        fo.critical_step(fo.Problem(EUCLID, "sum(w^2)"), rule, np.zeros(600))


@pytest.mark.parametrize(
    ("d", "direction", "derivative"),
    [
        (3, "inv(A) @ grad(w)", lambda A, c: np.linalg.inv(A)),
        (60, "(A*A) @ grad(w)", lambda A, c: A * A),
        (3, "inv(A + outer(w, w)) @ grad(w)", lambda A, c: np.linalg.inv(A + np.outer(c, c))),
        (60, "prod(w)*grad(w)", lambda A, c: c.prod() * np.eye(len(c))),
        (60, "grad(w) + prod(w) - prod(c)", lambda A, c: np.eye(len(c)) + c.prod() / c),
        (
            3,
            "grad(w) + logdet(A + outer(w, w)) - logdet(A + outer(c, c))",
            lambda A, c: np.eye(len(c)) + 2 * np.linalg.solve(A + np.outer(c, c), c),
        ),
    ],
)
def test_rules_with_matrix_algebra(d, direction, derivative):
    c = np.linspace(0.8, 1.3, d)
    A = np.diag(c) + 0.1
    problem = fo.Problem(EUCLID, "sum((w - c)^2)/2", params={"c": c})
    rule = fo.Scheme(f"w -= step*({direction})", params={"A": A, "c": c})
    expected = 2 / np.linalg.eigvals(derivative(A, c)).real.max()
    assert fo.critical_step(problem, rule, c) == pytest.approx(expected, rel=1e-8)


def test_a_narrow_band_of_unstable_steps():
    rule = fo.Scheme("g = grad(w); w -= step*(g + grad(w - step*a*g))/2", state={"a": 0.2499})
    expected = np.roots([0.2499 / 2, -1, 2]).min()
    assert fo.critical_step(fo.Problem("w^2/2", "w^2/2"), rule, 0) == pytest.approx(expected, rel=1e-7)


def test_rules_that_are_stable_at_every_step_or_at_none():
    vertex, bowl = fo.Problem(ENTROPY, "dot(c, w)", fo.Simplex(), params={"c": [1, 2, 5]}), fo.Problem("w^2/2", "w^2/2")
    assert fo.critical_step(vertex, HEAVY_BALL, [1, 0, 0]) == np.inf
    assert fo.critical_step(bowl, fo.Scheme("w -= step/(1 + step)*grad(w)"), 0) == np.inf
    assert fo.critical_step(bowl, fo.Scheme("w += step*grad(w)"), 0) == 0
    assert fo.critical_step(bowl, fo.schemes.heavy_ball(1.1), 0) == 0


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("w -= step*sign(grad(w))", r"no derivative.*sign\(grad\(w\)\) jumps"),
        ("w -= step*grad(w)/norm(grad(w))", "no derivative.*no value"),
        ("w -= step*max(grad(w), 0)", "no derivative.*kink"),
        ("s = where(dot(s, grad(w)) > 0, 0, s/2) - step*grad(w); w += s", "no derivative.*jumps"),
        ("w -= step*grad(w)/sqrt(k)", "keeps changing"),
        ("w -= step*(grad(w) + w/10)", "moves away"),
        ("w -= step*grad(2*w)", "at another point"),
        ("s += grad(w)^2; w -= step*grad(w)/(sqrt(s) + 0.01)", "does not fade"),
    ],
)
def test_rules_that_have_no_critical_step(rule, message):
    with pytest.raises(ValueError, match=message):
        fo.critical_step(quadratic(EUCLID, CENTRE), fo.Scheme(rule, state={"s": 0}), CENTRE)


@pytest.mark.parametrize("term", ["abs(w)", "abs(w)*(1 + w^2)"])
def test_proximal_steps_have_the_limit_of_the_lassos_support(term):
    params = {"K": K, "c": [2, -1.5, 0.12]}
    problem = fo.Problem(EUCLID, f"dot(w - c, K @ (w - c))/2 + 0.15*sum({term})", params=params)
    minimizer = fo.run(problem, "proximal_gradient", THIRDS, 0.3, steps=500).final
    assert (minimizer == 0).tolist() == [False, False, True]
    step = fo.critical_step(problem, "proximal_gradient", minimizer.round(3))
    near = minimizer + np.array([1e-5, 1e-5, 0])
    final = fo.run(problem, "proximal_gradient", near, [0.99 * step, 1.01 * step], steps=2000, save="last").final
    below, above = np.abs(final - minimizer).max(axis=1)
    assert below < 1e-9 < 1e-5 < above
    assert fo.critical_step(problem, "proximal_point", minimizer) == np.inf
