import warnings

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.collections import PolyCollection
from scipy.integrate import solve_ivp
from scipy.spatial import KDTree

import flowopt as fo
from flowopt.plot import style

ENTROPY = "x*log(x) + y*log(y)"
BOWL = "(x - 1)^2 + (y - 1)^2 + x*y"
CORNERS = np.array([[0, 0], [1, 0], [0.5, np.sqrt(3) / 2]])


def slope(x, y):
    return np.array([2 * (x - 1) + y, 2 * (y - 1) + x])


def entropy_field(x, y):
    return -np.array([x, y]) * slope(x, y)


def quietly(make, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=fo.RunWarning):
        return make(*arguments, **options)


def on_screen(ax, xy):
    return (ax.transData + ax.transAxes.inverted()).transform(xy)


def barycentric(xy):
    return np.linalg.solve(np.vstack([CORNERS.T, np.ones(3)]), np.column_stack([xy, np.ones(len(xy))]).T).T


def assert_follow(ax, lines, field):
    """Each line's pieces point along the field, on the screen, and its end is on the flow from its start."""
    assert len(lines) >= 10
    for line in lines:
        middle = (line[1:] + line[:-1]) / 2
        velocity = field(*middle.T).T
        along = on_screen(ax, middle + 1e-7 * velocity / np.abs(velocity).max()) - on_screen(ax, middle)
        angles = np.angle((np.diff(on_screen(ax, line), axis=0) @ [1, 1j]) / (along @ [1, 1j]))
        assert np.quantile(np.abs(angles), 0.8) < 0.02
    longest = max(lines, key=len)
    flow = solve_ivp(lambda _, w: field(*w), (0, 300), longest[0], "LSODA", dense_output=True, rtol=1e-9)
    truth = KDTree(on_screen(ax, flow.sol(np.append(0, np.geomspace(1e-5, 300, 60_000))).T))
    assert truth.query(on_screen(ax, longest))[0].max() < 2e-3


@pytest.fixture(scope="module")
def problem():
    return fo.Problem(ENTROPY, BOWL)


CASES = {
    "entropy": (ENTROPY, None, {}, entropy_field, lambda x, y: (x > 0) & (y > 0)),
    "log axes": (ENTROPY, None, {"log": True}, entropy_field, lambda x, y: (x > 0) & (y > 0)),
    "dual": (
        ENTROPY,
        None,
        {"coordinates": "dual"},
        lambda *theta: -slope(*np.exp(np.subtract(theta, 1))),
        lambda x, y: np.isfinite(x + y),
    ),
    "box": (
        ENTROPY,
        fo.Box(0.2, [1, 2]),
        {},
        entropy_field,
        lambda x, y: (x >= 0.2) & (x <= 1) & (y >= 0.2) & (y <= 2),
    ),
    "ball": (ENTROPY, fo.Ball(0.8), {}, entropy_field, lambda x, y: (np.hypot(x, y) <= 0.8) & (x > 0) & (y > 0)),
    "metric": (
        fo.Metric([["1/y", 0], [0, "1/y"]], variables="x, y", domain={"y": (0, None)}),
        None,
        {},
        lambda x, y: -y * slope(x, y),
        lambda x, y: y > 0,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_stream_lines_are_flows_inside_the_feasible_set(case, drawn):
    geometry, constraint, options, field, is_feasible = CASES[case]
    ax = fo.plot.portrait(fo.Problem(geometry, BOWL, constraint), **options)
    lines = drawn(ax, "stream lines")[0].get_segments()
    assert is_feasible(*np.vstack(lines).T).all()
    assert_follow(ax, lines, field)


def test_stream_lines_fill_the_window_keep_apart_and_have_arrows(problem, drawn):
    ax = fo.plot.portrait(problem, window=((0.1, 2), (0.1, 2)))
    lines = drawn(ax, "stream lines")[0].get_segments()
    shown = [on_screen(ax, line) for line in lines]
    assert KDTree(np.vstack(shown)).query(np.random.default_rng(0).random((500, 2)))[0].max() < 0.08
    for k, line in enumerate(shown[1:], 1):
        assert KDTree(np.vstack(shown[:k])).query(line)[0].min() > 0.012
    (heads,) = (one for one in ax.collections if type(one) is PolyCollection)
    tips, *feet = np.array([head.vertices[:3] for head in heads.get_paths()]).swapaxes(0, 1)
    assert len(tips) >= len(lines)
    assert (((tips - np.mean(feet, axis=0)) * entropy_field(*tips.T).T).sum(axis=1) > 0).all()


def test_level_sets_and_edges_are_where_they_should_be(drawn):
    ax = fo.plot.portrait(fo.Problem(ENTROPY, BOWL, fo.Ball(1.5)), streams=0)
    (contours,) = (one for one in ax.collections if getattr(one, "filled", True) is False)
    for level, path in zip(contours.levels, contours.get_paths(), strict=True):
        x, y = path.vertices.T
        np.testing.assert_allclose((x - 1) ** 2 + (y - 1) ** 2 + x * y, level, atol=1e-3)
    np.testing.assert_allclose(np.hypot(*np.vstack(drawn(ax, "constraint")[0].get_segments()).T), 1.5, atol=1e-4)
    np.testing.assert_allclose(np.vstack(drawn(ax, "edge of")[0].get_segments()).min(axis=1), 0, atol=1e-4)


def test_an_equality_in_two_variables_is_a_line(drawn):
    ax = fo.plot.portrait(fo.Problem(ENTROPY, BOWL, fo.Affine([1, 2], 3)))
    for label in "constraint", "stream lines":
        np.testing.assert_allclose(np.vstack(drawn(ax, label)[0].get_segments()) @ [1, 2], 3, atol=1e-4)


def test_the_triangle_shows_the_replicator_flow(drawn):
    problem = fo.Problem(fo.potentials.entropy(), "(x - 1/2)^2 + y^2 + z^2", fo.Simplex())
    flow = fo.flow(problem, [0.1, 0.2, 0.7], 3)
    ax = fo.plot.portrait(problem, flow)

    def field(*xy):
        w = barycentric(np.column_stack(xy))
        g = 2 * (w - [0.5, 0, 0])
        return (-w * (g - (w * g).sum(axis=1, keepdims=True)) @ CORNERS).T.reshape(np.shape(xy))

    lines = drawn(ax, "stream lines")[0].get_segments()
    assert barycentric(np.vstack(lines)).min() > 0
    assert_follow(ax, lines, field)
    np.testing.assert_allclose(barycentric(drawn(ax, "flow")[0].get_xydata())[[0, -1]], flow.w[[0, -1]], atol=1e-7)
    assert {text.get_text(): tuple(text.xy) for text in ax.texts}["y = 1"] == (1, 0)
    dual = fo.plot.portrait(problem, flow, coordinates="dual")
    assert dual.get_xlabel() == "θ(x) − θ(z)"
    np.testing.assert_allclose(drawn(dual, "flow")[0].get_xydata()[0], np.log([1 / 7, 2 / 7]))


def test_a_flow_with_one_saved_point_is_a_smooth_curve(drawn):
    problem = fo.Problem(ENTROPY, "x + 300*y")
    ax = fo.plot.portrait(problem, fo.flow(problem, [1, 2], 50, save="last"))
    x, y = drawn(ax, "flow")[0].get_data()
    np.testing.assert_allclose(y, 2 * x**300, atol=1e-6)
    assert np.abs(np.diff(on_screen(ax, np.column_stack([x, y])), axis=0)).max() < 0.03


def test_each_scheme_is_straight_in_its_own_coordinates(problem, drawn):
    runs = [make(problem, [0.3, 2], 0.3, steps=1) for make in (fo.mirror_descent, fo.natural_gradient)]
    primal, dual = fo.plot.portrait(problem, *runs, coordinates="both")

    def bend(ax, label):
        xy = drawn(ax, label)[0].get_xydata()
        return np.linalg.svd(on_screen(ax, xy) - on_screen(ax, xy[:1]))[1][1]

    assert bend(primal, "natural") < 1e-9 < 1e-3 < bend(primal, "mirror")
    assert bend(dual, "mirror") < 1e-9 < 1e-3 < bend(dual, "natural")
    assert (primal.get_xlabel(), dual.get_ylabel()) == ("x", "θ(y)")


def test_dual_paths_go_on_where_the_point_has_underflowed(drawn):
    problem = fo.Problem(ENTROPY, "x + 300*y")
    ax = fo.plot.portrait(problem, fo.flow(problem, [1, 1], 5), coordinates="dual")
    x, y = drawn(ax, "flow")[0].get_data()
    np.testing.assert_allclose(y - 1, 300 * (x - 1), atol=1e-2)
    assert y[-1] == pytest.approx(-1499)


def test_a_batch_is_one_entry_with_every_run(problem, drawn):
    starts = np.random.default_rng(0).uniform(0.2, 2, (2, 3, 2))
    runs = fo.mirror_descent(problem, starts, [0.05, 0.1, 0.2], t=1)
    ax = fo.plot.portrait(problem, runs)
    (line,) = drawn(ax, "mirror descent, steps 0.05 to 0.2")
    xy = line.get_xydata()
    assert KDTree(xy[~np.isnan(xy[:, 0])]).query(runs.w.reshape(-1, 2))[0].max() == 0
    assert (np.abs(on_screen(ax, runs.w.reshape(-1, 2)) - 0.5) < 0.5).all()


@pytest.mark.parametrize("steps", [200, 3000])
def test_a_runaway_leaves_the_window_on_the_problem(steps, drawn):
    problem = fo.Problem("x^2/2 + y^2/2", BOWL)
    run = quietly(fo.mirror_descent, problem, [2, 0.5], 0.9, steps=steps)
    ax = fo.plot.portrait(problem, run)
    assert np.abs([ax.get_xlim(), ax.get_ylim()]).max() < 10
    assert (np.abs(on_screen(ax, [[2, 0.5], [0.7, 0.66]]) - 0.5) < 0.5).all()
    assert len(drawn(ax, "mirror descent diverged")) == (not run.ok) == (steps == 3000)
    ax.figure.canvas.draw()


def test_a_cross_marks_the_last_good_point(problem, drawn):
    run = quietly(fo.natural_gradient, problem, [0.1, 0.1], 3, steps=9)
    (cross,) = drawn(fo.plot.portrait(problem, run), "natural gradient left the domain")
    np.testing.assert_allclose(cross.get_xydata(), run.w[[run.steps]])


def test_the_default_window_finds_a_distant_minimizer():
    ax = fo.plot.portrait(fo.Problem("x^2/2 + y^2/2", "(x - 500)^2 + (y + 80)^2"))
    assert (np.abs(on_screen(ax, [500, -80]) - 0.5) < 0.45).all()


def test_one_variable_is_drawn_against_time_among_other_flows(drawn):
    problem = fo.Problem("w*log(w)", "(w - 1)^2/2")
    ax = fo.plot.portrait(problem, fo.flow(problem, 0.1, 6))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("time", "w")
    curves = [drawn(ax, "flow")[0].get_xydata(), *drawn(ax, "flows from")[0].get_segments()]
    assert len(curves) > 10
    for t, w in (curve.T for curve in curves):
        np.testing.assert_allclose(w, 1 / (1 + (1 / w[0] - 1) * np.exp(-t)), rtol=1e-4)
    assert drawn(ax, "edge of the domain")[0].get_ydata()[0] == pytest.approx(0, abs=1e-6)


def test_many_variables_are_drawn_against_time_or_as_a_pair(drawn):
    problem = fo.Problem(fo.potentials.entropy(), "a + 2*b + 2.01*c")
    flow = fo.flow(problem, [1, 1, 1], 2)
    ax = fo.plot.portrait(problem, flow)
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in ax.texts]
    assert [text.get_text() for text in ax.texts] == ["c", "b", "a"]
    assert not boxes[0].overlaps(boxes[1])
    t, b = drawn(fo.plot.history(problem, flow, only="b"), "flow")[0].get_data()
    np.testing.assert_allclose(b, np.exp(-2 * t), rtol=1e-7)
    ax = fo.plot.portrait(problem, flow, pair=("b", 0))
    b, a = drawn(ax, "flow")[0].get_data()
    np.testing.assert_allclose(b, a**2, rtol=1e-7)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b", "a")
    assert not drawn(ax, "stream lines")


def test_it_draws_on_given_axes_and_changes_no_setting(problem):
    figure, axes = pyplot.subplots(1, 2)
    settings = dict(matplotlib.rcParams)
    assert fo.plot.portrait(problem, ax=axes[0]) is axes[0]
    assert axes[0].get_legend()
    assert not axes[1].has_data()
    assert pyplot.get_fignums() == [figure.number]
    assert dict(matplotlib.rcParams) == settings


def test_the_legend_fits_in_the_figure_below_the_label(problem):
    runs = [fo.run(problem, name, [0.3, 2], 0.1, t=1) for name in ("mirror_descent", "natural_gradient")]
    ax = fo.plot.portrait(problem, fo.flow(problem, [0.3, 2], 1), *runs)
    ax.figure.canvas.draw()
    box = ax.get_legend().get_window_extent()
    assert ax.figure.bbox.contains(*box.min)
    assert ax.figure.bbox.contains(*box.max)
    assert box.y1 <= ax.xaxis.label.get_window_extent().y0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": ((-2, -1), (1, 2))}, "no point of the problem's domain"),
        ({"window": ((2, 1), (1, 2))}, "is empty"),
        ({"window": (0, 1)}, "left, right"),
        ({"window": ((0, 1), (1, 2)), "log": "x"}, "must be positive"),
        ({"coordinates": "polar"}, "'primal', 'dual'"),
        ({"pair": ("x", "q")}, "no coordinate 'q'"),
        ({"pair": ("x", 0)}, "two different"),
        ({"log": "z"}, "log must be"),
        ({"streams": -1}, "streams must be"),
    ],
)
def test_bad_options_are_refused_before_a_figure_is_made(problem, options, message):
    with pytest.raises(ValueError, match=message):
        fo.plot.portrait(problem, **options)
    assert not pyplot.get_fignums()


def test_bad_arguments_are_named(problem):
    flow = fo.flow(problem, [1, 1], 1)
    with pytest.raises(TypeError, match="must be a Problem"):
        fo.plot.portrait(flow)
    with pytest.raises(TypeError, match="Unpack a list"):
        fo.plot.portrait(problem, [flow])
    with pytest.raises(TypeError, match="2 Matplotlib Axes"):
        fo.plot.portrait(problem, coordinates="both", ax=pyplot.gca())
    with pytest.raises(ValueError, match="no dual coordinates"):
        fo.plot.portrait(fo.Problem(CASES["metric"][0], BOWL), coordinates="dual")


def test_each_scheme_has_its_own_colour_and_a_readable_label():
    names = ["flow", "mirror_descent", "natural_gradient", "mirror_prox", "proximal_point", "heun_dual", "mine"]
    assert len({style.color(name) for name in names}) == len(names)
    assert style.color("mirror_descent_modified") == style.color("euler_dual") == style.color("mirror_descent")
    assert style.label("rk4_dual") == "RK4 (dual)"


def test_stream_lines_go_on_where_theta_rounds_to_the_end_of_its_range(drawn):
    problem = fo.Problem("log(1 + exp(x)) + log(1 + exp(y))", "sigmoid(y) - sigmoid(x)")
    lines = drawn(fo.plot.portrait(problem, fo.flow(problem, [0, 0], 60)), "stream lines")[0].get_segments()
    assert max(np.ptp(line.sum(axis=1)) for line in lines) < 0.01
    assert max(line[:, 0].max() for line in lines) > 55
