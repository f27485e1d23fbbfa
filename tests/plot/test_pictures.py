import numpy as np
import pytest
from matplotlib import pyplot
from scipy.special import kl_div

import flowopt as fo

ENTROPY = "x*log(x) + y*log(y)"
RATES = np.array([1.0, 3.0])


@pytest.fixture(scope="module")
def decay():
    """The flow is w0 exp(-RATES t), mirror descent is exact, and an NGD step multiplies by 1 - step RATES."""
    return fo.Problem(ENTROPY, "x + 3*y")


def outlines(ax, drawn, label):
    return np.array([path.vertices for path in drawn(ax, label)[0].get_paths()])


@pytest.mark.parametrize("coordinates", ["primal", "dual"])
def test_ellipses_have_one_length_in_the_metric(decay, drawn, coordinates):
    centres = np.array([[0.5, 2], [1, 0.3]])[:, None]
    ax = fo.plot.ellipses(decay, at=centres[:, 0], radius=0.1, coordinates=coordinates)
    rims = outlines(ax, drawn, "steps of length 0.1")
    steps = rims - centres if coordinates == "primal" else (rims - 1 - np.log(centres)) * centres
    np.testing.assert_allclose((steps**2 / centres).sum(axis=2), 0.01)


def test_default_ellipses_keep_apart(decay, drawn):
    rims = outlines(fo.plot.ellipses(decay, at=5, window=((0.1, 3), (0.1, 3))), drawn, "steps of length")
    low, high = rims.min(axis=1), rims.max(axis=1)
    assert len(rims) == 25
    assert ((low[:, None] < high) & (high[:, None] > low)).all(axis=2).sum() == 25


def test_balls_are_level_sets_of_the_divergence_or_end_at_the_edge(decay, drawn):
    centres = np.array([[1.5, 2], [0.2, 1]])
    ax = fo.plot.balls(decay, at=centres, radius=1)
    rims = outlines(ax, drawn, "D(·, centre) ≤ 0.5")
    divergences = kl_div(rims, centres[:, None]).sum(axis=2)
    at_edge = rims.min(axis=2) < 1e-6
    np.testing.assert_allclose(divergences[~at_edge], 0.5, rtol=1e-6)
    assert at_edge[1].any()
    assert (divergences[at_edge] <= 0.5).all()
    assert rims[..., 1].max() < ax.get_ylim()[1]


def test_one_step_shows_a_curve_and_a_line(decay, drawn):
    ax = fo.plot.step(decay, [1, 1], 0.2)
    x, y = drawn(ax, "mirror descent")[0].get_data()
    np.testing.assert_allclose(y, x**3)
    miss = np.linalg.norm(np.exp(-0.2 * RATES) - 1 + 0.2 * RATES)
    x, y = drawn(ax, f"natural gradient, off by {miss:.2g}")[0].get_data()
    np.testing.assert_allclose(1 - y, 3 * (1 - x), atol=1e-12)
    assert x[-1] == pytest.approx(0.8)


def test_a_step_out_of_the_domain_ends_at_the_edge(decay, drawn):
    (cross,) = drawn(fo.plot.step(decay, [1, 1], 0.5), "natural gradient left the domain")
    np.testing.assert_allclose(cross.get_xydata(), [[2 / 3, 0]], atol=0.01)


def test_iterates_lie_near_their_modified_flow(decay, drawn):
    ax = fo.plot.modified(decay, [1, 1], 0.1, 1, schemes="natural_gradient", terms=2)
    x, y = drawn(ax, "modified flow of natural gradient")[0].get_data()
    # The series of -log(1 - step r) / step.
    rates = RATES + 0.1 * RATES**2 / 2 + 0.01 * RATES**3 / 3
    np.testing.assert_allclose(y, x ** (rates[1] / rates[0]), rtol=1e-5)
    (dots,) = (line for line in ax.lines if line.get_marker() == "s" and len(line.get_xdata()) == 11)
    np.testing.assert_allclose(dots.get_xydata(), (1 - 0.1 * RATES) ** np.arange(11)[:, None])


def test_distance_is_to_the_flow_from_each_start_at_equal_times(decay, drawn):
    starts, steps = np.array([[1, 1], [2, 0.5]]), [0.1, 0.25]
    runs = fo.natural_gradient(decay, starts, steps, t=1)
    ax = fo.plot.distance(decay, fo.flow(decay, [1, 1], 1), runs, norm=1)
    curves = np.append(drawn(ax, "natural")[0].get_xydata(), [np.nan] * 2).reshape(2, -1, 2)
    for start, step, (t, distance) in zip(starts, steps, curves[:, 1:-1].swapaxes(1, 2), strict=True):
        gaps = np.exp(-RATES * t[:, None]) - (1 - step * RATES) ** np.rint(t[:, None] / step)
        np.testing.assert_allclose(distance, np.abs(gaps) @ start, rtol=1e-8)
    assert ax.get_yscale() == "log"
    assert not drawn(ax, "flow")


def test_objective_turns_logarithmic_when_it_spans_decades(decay, drawn):
    assert fo.plot.objective(decay, fo.flow(decay, [1, 1], 1)).get_yscale() == "linear"
    ax = fo.plot.objective(decay, fo.flow(decay, [1, 1], 10))
    t, value = drawn(ax, "flow")[0].get_data()
    np.testing.assert_allclose(value, np.exp(-t) + 3 * np.exp(-3 * t), rtol=1e-6)
    assert ax.get_yscale() == "log"
    shifted = drawn(fo.plot.objective(decay, fo.flow(decay, [1, 1], 1), minimum=-1), "flow")[0]
    assert shifted.get_ydata()[0] == 5


@pytest.mark.parametrize("picture", ["distance", "objective", "history"])
def test_a_breakdown_at_the_first_step_is_marked(decay, drawn, picture):
    with pytest.warns(fo.RunWarning):
        run = fo.natural_gradient(decay, [1, 1], 0.5, steps=4)
    ax = getattr(fo.plot, picture)(decay, run)
    assert not drawn(ax, "natural gradient left the domain")[0].get_xdata().any()
    ax.figure.canvas.draw()


def test_the_map_of_starts_agrees_with_plain_loops(drawn):
    problem = fo.Problem(ENTROPY, "(x - 1)^2/2 + (y - 1)^2/2")
    ax = fo.plot.closer(problem, 0.5, 2, window=((0, 4), (0, 4)), resolution=8)
    w0 = md = ngd = np.stack(np.meshgrid(*[np.arange(0.25, 4, 0.5)] * 2), axis=-1)
    errors = np.zeros((2, 8, 8))
    for k in range(1, 5):
        md, ngd = md * np.exp(0.5 * (1 - md)), ngd * (1 + 0.5 * (1 - ngd))
        flow = 1 / (1 + (1 / w0 - 1) * np.exp(-0.5 * k))
        errors = np.maximum(errors, np.linalg.norm([md - flow, ngd - flow], axis=-1))
    leaves = w0.max(axis=-1) > 3
    ratio = ax.collections[0].get_array().filled(np.nan)
    np.testing.assert_allclose(ratio, np.where(leaves, np.nan, errors[0] / errors[1]), rtol=1e-6)
    (hatched,) = drawn(ax, "natural gradient left the domain")
    assert (hatched.get_path().contains_points(w0.reshape(-1, 2)) == leaves.ravel()).all()
    assert not drawn(ax, "mirror descent left")


@pytest.mark.parametrize("coordinates", ["primal", "dual"])
def test_the_predicted_ellipses_hold_most_of_their_clouds(drawn, coordinates):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 2)) @ [[1, 0.6], [0, 0.8]]
    loss = fo.Objective("(dot(x, w) - y)^2/2", data={"x": x, "y": x @ [1.5, 0.5] + rng.normal(size=50)})
    problem = fo.Problem(fo.potentials.entropy(), loss)
    ax = fo.plot.cloud(problem, [0.3, 2], 0.002, [0.5, 2], batch_size=2, repeats=2000, seed=1, coordinates=coordinates)
    clouds = drawn(ax, "mirror descent, 2,000 runs")[0].get_xydata().reshape(2, -1, 2)
    for cloud, ellipse in zip(clouds, drawn(ax, "predicted"), strict=True):
        assert ellipse.get_path().contains_points(cloud).mean() == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(
    ("picture", "arguments", "options", "message"),
    [
        ("step", ([[1, 1], [2, 2]], 0.1), {}, "one start"),
        ("step", ([1, 1], -0.1), {}, "step must be one positive"),
        ("step", ([1, 1], 0.1), {"schemes": []}, "schemes is empty"),
        ("closer", (0.1, 1), {"schemes": "mirror_descent"}, "two schemes"),
        ("ellipses", (), {"at": [[-1, 1]]}, "outside"),
        ("distance", (), {}, "nothing to draw"),
        ("animate", (), {}, "nothing to animate"),
        ("cloud", ([1, 1], 0.1, 1), {}, "data"),
    ],
)
def test_bad_arguments_are_refused_before_a_figure_is_made(decay, picture, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(fo.plot, picture)(decay, *arguments, **options)
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("name", ["portrait", "history", "distance", "objective", "ellipses", "balls", "animate"])
@pytest.mark.parametrize("variables", ["u, v", "y, x"])
def test_a_run_in_other_variables_is_refused_by_name(name, variables):
    formula = " + ".join(f"{variable}^2" for variable in variables.split(", "))
    run = fo.mirror_descent(fo.Problem(fo.Potential(formula, variables=variables), formula), [1, 2], 0.1, steps=2)
    with pytest.raises(ValueError, match=rf"mirror_descent is in \({variables}\), but the problem is in \(x, y\)"):
        getattr(fo.plot, name)(fo.Problem("x^2 + y^2", "x*y"), run)
