import pickle

import matplotlib.pyplot as plt
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flowopt as fo

pytestmark = pytest.mark.filterwarnings("error")

ENTROPY = fo.potentials.entropy()
MAPS = {
    "natural_gradient": lambda w, step: w - step * w * (w - 1),
    "mirror_descent": lambda w, step: w * mp.exp(-step * (w - 1)),
}


def problem_with(a=(1.0,), c=(0.0,), constraint=None):
    return fo.Problem(ENTROPY, "sum(a*(w - 1)^2/2 + c*w)", constraint, params={"a": a, "c": c})


def flip(scheme, period, step):
    """The step near a guess at which a cycle's multiplier is -1, from mpmath."""

    def repeated(w, step, count=period):
        for _ in range(count):
            w = MAPS[scheme](w, step)
        return w

    def equations(w, step):
        return repeated(w, step) - w, mp.diff(lambda u: repeated(u, step), w) + 1

    return float(mp.findroot(equations, (repeated(mp.mpf(0.4), step - 0.002, 800), step))[1])


@pytest.mark.parametrize("grid", [[2.68, 1.0], np.linspace(1.5, 2.68, 60)], ids=["coarse", "fine"])
@pytest.mark.parametrize(
    ("scheme", "guesses"), [("natural_gradient", [2, 2.449, 2.544]), ("mirror_descent", [2, 2.526, 2.656])]
)
def test_doublings_are_refined_beyond_the_grid(scheme, guesses, grid):
    expected = [flip(scheme, 2**k, guess) for k, guess in enumerate(guesses)]
    assert_allclose(fo.bifurcation(problem_with(), scheme, [0.4], grid).doublings[:3], expected, rtol=1e-8)


def test_periods_are_right_where_orbits_converge_slowly():
    step = [1e-3, 1.5, 1.999, 1.99999, 2.0001, 2.001, 2.4494, 2.4496, 2.55, 2.7, 2.835, 3.1]
    diagram = fo.bifurcation(problem_with(), "natural_gradient", [0.4], step)
    assert_array_equal(diagram.period, [1, 1, 1, 1, 2, 2, 2, 4, 8, 0, 3, 0])
    assert_array_equal(diagram.status, ["done"] * 11 + ["left_domain"])
    assert np.isnan(diagram.points[-1]).all()
    assert "Periods double at 2, 2.44949, 2.54409" in repr(diagram)
    assert "left_domain: 1, the first at 3.1" in repr(pickle.loads(pickle.dumps(diagram)))


def test_points_are_the_end_of_the_run():
    diagram = fo.bifurcation(problem_with(), "mirror_descent", [0.4], [2.2, 2.6], steps=300)
    run = fo.mirror_descent(problem_with(), [0.4], [2.2, 2.6], steps=300)
    assert_allclose(diagram.points, run.w[:, -128:], rtol=1e-12)


def test_exponents_of_the_logistic_map():
    step = np.array([0.5, 1.7, 2.3, 3 - 1e-9, 3.1])
    expected = [np.log(0.5), np.log(0.7), np.log(abs(5 - 2.3**2)) / 2, np.log(2), np.nan]
    found = fo.bifurcation(problem_with(), "natural_gradient", [0.4], step).lyapunov
    assert_allclose(found[:3], expected[:3], atol=1e-6)
    assert_allclose(found[3:], expected[3:], atol=5e-3)


def test_an_orbit_that_underflows_is_not_at_rest():
    diagram = fo.bifurcation(problem_with(), "mirror_descent", [0.4], [15, 25, 60])
    assert diagram.ok.all()
    assert not diagram.points.any()
    assert not diagram.period.any()


@pytest.mark.parametrize(
    ("scheme", "rate", "doublings"),
    [("mirror_descent", -0.1, [2, 2.5265, 2.6564]), ("natural_gradient", np.log(0.9), [2, 2.4495, 2.5441])],
)
def test_a_coordinate_may_fade_into_an_edge(scheme, rate, doublings):
    diagram = fo.bifurcation(problem_with([1, 0], [0, 0.1]), scheme, [0.4, 0.4], [1, 2.2, 2.67])
    assert_array_equal(diagram.period[:2], [1, 2])
    assert diagram.lyapunov[0] == pytest.approx(rate, abs=1e-6)
    assert_allclose(diagram.doublings[:3], doublings, atol=1e-4)


def test_many_dimensions():
    a = np.append(np.linspace(0.1, 0.7, 39), 1)
    diagram = fo.bifurcation(problem_with(a, 0 * a), "mirror_descent", 0.4 + 0 * a, [1.9995, 2.55], steps=2000)
    assert_array_equal(diagram.period, [1, 4])
    assert_allclose(diagram.doublings, [2, 2.52646773], rtol=1e-7)


@pytest.mark.parametrize("scheme", ["mirror_descent", "natural_gradient"])
def test_on_the_simplex_the_first_doubling_is_the_critical_step(scheme):
    target = np.array([0.5, 0.3, 0.2])
    problem = fo.Problem(ENTROPY, "sum((w - c)^2)/2", fo.Simplex(), params={"c": target})
    values = np.linalg.eigvalsh(np.diag(target) - np.outer(target, target))
    diagram = fo.bifurcation(problem, scheme, [0.45, 0.33, 0.22], [1, 5.4], steps=2000)
    assert_array_equal(diagram.period, [1, 2])
    assert_allclose(diagram.doublings, [2 / values[2]], rtol=1e-7)
    assert diagram.lyapunov[0] == pytest.approx(np.log(1 - values[1]), abs=1e-5)


def test_schemes_and_problems_that_never_double():
    implicit = fo.bifurcation(problem_with(), "proximal_point", [0.4], [1, 9], steps=400)
    assert_array_equal(implicit.period, [1, 1])
    assert_allclose(implicit.lyapunov, -np.log([2, 10]), atol=1e-5)
    linear = fo.bifurcation(fo.Problem("w^2/2", "w^2/2"), "mirror_descent", 1, [0.5, 1.9, 2.5])
    assert_array_equal(linear.period, [1, 1, 0])
    assert_allclose(linear.lyapunov, np.log([0.5, 0.9, np.nan]), atol=1e-6)
    assert implicit.doublings.size == linear.doublings.size == 0


@pytest.mark.parametrize("scheme", ["mirror_descent", fo.schemes.heavy_ball(0.05)], ids=["plain", "momentum"])
def test_a_line_of_minimizers_has_one_cascade(scheme):
    problem = fo.Problem(ENTROPY, "(x + 2*y - 1)^2/2")
    diagram = fo.bifurcation(problem, scheme, [0.6, 0.3], [0.5, 2])
    first = fo.critical_step(problem, scheme, diagram.points[0, -1])
    assert diagram.doublings[0] == pytest.approx(first, rel=1e-7)
    sides = np.outer(diagram.doublings[1:3], [0.999, 1.001]).ravel()
    assert_array_equal(fo.bifurcation(problem, scheme, [0.6, 0.3], sides).period, [2, 4, 4, 8])


def test_the_picture():
    diagram = fo.bifurcation(problem_with(), "natural_gradient", [0.4], [1.5, 2.2, 3.1])
    ax = plt.subplots()[1]
    assert diagram.plot(ax=ax, coordinate="w[0]") is ax
    assert_array_equal(ax.lines[0].get_ydata(), diagram.points.ravel())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("step size", "w[0]")
    assert_array_equal(diagram.plot(lyapunov=True)[1].lines[1].get_ydata(), diagram.lyapunov)
    plt.close("all")
    with pytest.raises(ValueError, match="coordinate"):
        diagram.plot(coordinate=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w0": [[0.4], [0.5]]}, "one point"),
        ({"w0": [-1]}, "outside"),
        ({"step": [[1, 2]]}, "list of step sizes"),
        ({"step": [1, -2]}, "positive"),
        ({"step": []}, "empty"),
        ({"steps": 2}, "at least"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        fo.bifurcation(problem_with(), "mirror_descent", **{"w0": [0.4], "step": [1, 2]} | change)


def test_dual_averaging_under_inequalities_is_no_map():
    with pytest.raises(ValueError, match="earlier gradients"):
        fo.bifurcation(problem_with(constraint=fo.Box(0.1, 2)), "dual_averaging", [0.4], [1, 2])


HENON = "x = w; w = 1 - step*w^2 + y; y = 0.3*x"


@pytest.mark.parametrize("more", ["", "; total += w; mean += (w - mean)/k"], ids=["alone", "with running sums"])
def test_the_henon_map(more):
    rule = fo.Scheme(HENON + more, state={"total": 0, "y": 0, "mean": "w"})
    saved = pickle.dumps(fo.bifurcation(fo.Problem("w^2/2", "w"), rule, 0.1, [0.2, 0.5, 1, 1.24, 1.4], steps=50_000))
    diagram = pickle.loads(saved)
    assert_array_equal(diagram.period, [1, 2, 4, 7, 0])
    assert_allclose(diagram.doublings[:2], [3 * 0.7**2 / 4, 0.7**2 + 1.3**2 / 4], rtol=1e-8)
    assert_allclose(diagram.doublings[2:4], [1.025855, 1.051126], atol=1e-6)
    assert diagram.lyapunov[-1] == pytest.approx(0.419, abs=0.01)


def with_memory(name, state, step):
    """A step in plain NumPy for `problem_with()`, which takes complex numbers too."""
    theta, m, v = state
    g = np.exp(theta + 0.3 * m * (name == "nesterov")) - 1
    if name == "optimistic":
        return np.array([theta - step * (2 * g - m), g, 0 * v])
    if name == "adam":
        m, v = (m + g) / 2, 0.9 * v + 0.1 * g**2
        return np.array([theta - step * m / (np.sqrt(v) + 0.5), m, v])
    return np.array([theta + 0.3 * m - step * g, 0.3 * m - step * g, 0 * v])


@pytest.mark.parametrize(
    ("scheme", "step", "doubling"),
    [
        (fo.schemes.heavy_ball(0.3), [1, 2.7, 3.1, 3.3], 2.6),
        (fo.schemes.nesterov(0.3), [0.5, 1.7, 2.05, 2.2], 2.6 / 1.6),
        (fo.schemes.optimistic(), [0.6, 0.7, 1], 2 / 3),
        (fo.schemes.adam(0.5, 0.9, 0.5), [2.9, 3.1, 6], 3),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_momentum_against_plain_loops(scheme, step, doubling):
    state, step = np.outer([np.log(0.8), 0, 0], np.ones(len(step))), np.array(step)
    direction, logs, orbit = np.ones(state.shape), [], []
    for _ in range(4000):
        moved = with_memory(scheme.name, state + 1e-300j * direction, step)
        state, growth = moved.real, np.linalg.norm(moved.imag * 1e300, axis=0)
        direction = moved.imag * 1e300 / growth
        logs.append(np.log(growth))
        orbit.append(state[0])
    repeats = np.abs(np.array(orbit[-2:-66:-1]) - orbit[-1]) < 1e-9
    diagram = fo.bifurcation(problem_with(), scheme, [0.8], step)
    assert_array_equal(diagram.period, (repeats.argmax(axis=0) + 1) * repeats.any(axis=0))
    errors = np.abs(diagram.lyapunov - np.mean(logs[1000:], axis=0))
    assert (errors < np.where(diagram.period, 1e-3, 0.03)).all()
    assert diagram.doublings[0] == pytest.approx(doubling, rel=1e-7)


@pytest.mark.parametrize("first", ["1/norm(grad(w))/5", "1"])
def test_a_state_that_is_never_set_is_a_constant(first):
    rule = fo.Scheme("theta -= step*a*grad(w)", state={"a": first})
    diagram = fo.bifurcation(problem_with(), rule, [0.8], [0.5, 2.6])
    assert_allclose(diagram.doublings, [2, flip("mirror_descent", 2, 2.526)], rtol=1e-7)
    assert diagram.lyapunov[0] == pytest.approx(np.log(0.5), abs=1e-6)


def test_points_keep_the_clock_of_the_run():
    diagram = fo.bifurcation(problem_with(), "adam", [0.4], [0.01, 0.1], steps=300)
    assert_allclose(
        diagram.points, fo.run(problem_with(), "adam", [0.4], [0.01, 0.1], steps=300).w[:, -128:], rtol=1e-9
    )
    with pytest.raises(ValueError, match="keeps changing"):
        fo.bifurcation(problem_with(), "accelerated", [0.4], [0.1])


def test_memory_may_drift_across_a_constraint():
    problem = fo.Problem(ENTROPY, "sum((w - c)^2)/2 + sum(w)", fo.Simplex(), params={"c": [0.5, 0.3, 0.2]})
    lazy = fo.Scheme("z = z - step*grad(w); theta = z", state={"z": "theta"})
    found, expected = (fo.bifurcation(problem, s, [0.4, 0.35, 0.25], [1, 5.4, 7]) for s in (lazy, "mirror_descent"))
    assert_array_equal(found.period, [1, 2, 4])
    assert_allclose(found.doublings, expected.doublings, rtol=1e-6)
    assert_allclose(found.lyapunov, expected.lyapunov, atol=1e-4)


def test_memory_may_follow_a_coordinate_into_an_edge():
    rule = fo.Scheme("new = theta + 0.3*(theta - old) - step*grad(w); old = theta; theta = new", state={"old": "theta"})
    diagram = fo.bifurcation(problem_with([1, 0], [0, 0.1]), rule, [0.8, 0.4], [1, 2.7])
    assert_array_equal(diagram.period, [1, 2])
    assert_allclose(diagram.lyapunov, -0.1 * diagram.step / 0.7, rtol=1e-5)
    assert_allclose(diagram.doublings, [2.6], rtol=1e-7)


@pytest.mark.parametrize("scheme", MAPS)
def test_an_orbit_on_a_face_is_measured_within_it(scheme):
    diagram = fo.bifurcation(problem_with([1, 1], [0, 0]), scheme, [0.4, 0], [0.5, 1.7])
    assert_allclose(diagram.lyapunov, np.log([0.5, 0.7]), atol=1e-6)


def test_exponents_are_exact_far_below_what_a_twin_orbit_could_resolve():
    step = 1 - np.array([1e-3, 1e-9, 1e-12])
    found = fo.bifurcation(fo.Problem("w^2/2", "w^2/2"), "mirror_descent", 1, step, steps=100).lyapunov
    assert_allclose(found, np.log(1 - step), rtol=1e-5)


def test_an_orbit_that_lands_on_a_jump_keeps_its_exponent():
    """In one coordinate, steepest descent in any norm is gradient descent."""
    diagram = fo.bifurcation(fo.Problem("w^2/2", "(w - 1)^2/2"), fo.SteepestDescent("inf"), 0.4, [0.5, 0.75])
    assert_allclose(diagram.lyapunov, np.log([0.5, 0.25]), rtol=1e-6)


@pytest.mark.parametrize(
    ("objective", "curvature"),
    [
        ("loggamma(w) - w", lambda w: mp.psi(1, w)),
        ("-log(cos(w/2)) - w", lambda w: mp.sec(w / 2) ** 2 / 4),
        ("sum(w)^2 + sum(abs(w)^3) - 9*sum(w)", lambda w: 2 + 6 * w),
    ],
)
def test_tangents_pass_through_special_functions_and_sums(objective, curvature):
    diagram = fo.bifurcation(fo.Problem(ENTROPY, objective), "natural_gradient", [1.5], [0.05], steps=4000)
    w = diagram.points[0, -1, 0]
    assert diagram.lyapunov[0] == pytest.approx(np.log(abs(1 - 0.05 * w * float(curvature(w)))), rel=1e-11)


@pytest.mark.parametrize("scheme", MAPS)
def test_a_matrix_whose_eigenvalues_coincide(scheme):
    """At the identity von Neumann's Hessian is the identity too."""
    objective = fo.Objective("sum((X - C)^2)/2", variables={"X": (2, 2)}, params={"C": np.eye(2)})
    problem = fo.Problem(fo.potentials.von_neumann(2), objective)
    diagram = fo.bifurcation(problem, scheme, [0.8, 0.1, 0.1, 1.1], [0.5, 1.7], steps=400)
    assert_allclose(diagram.lyapunov, np.log([0.5, 0.7]), atol=1e-6)


@pytest.mark.parametrize("geometry", ["w^2/2", fo.potentials.p_norm(2.0)], ids=["plain", "norm"])
def test_an_orbit_that_ends_on_a_seeming_kink(geometry):
    problem = fo.Problem(geometry, fo.Objective("abs(w)^p/p + abs(w)^(p + 1)", params={"p": 2}))
    diagram = fo.bifurcation(problem, "mirror_descent", 0.1, [0.6, 0.9])
    assert not diagram.points.any()
    assert_allclose(diagram.lyapunov, np.log([0.4, 0.1]), rtol=1e-9)
