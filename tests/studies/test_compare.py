import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest

import flowopt as fo

MD, NGD = "mirror_descent", "natural_gradient"
ENTROPY = "w*log(w) - w"


@pytest.fixture(scope="module")
def valley():
    return fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize(
    ("potential", "objective", "w0", "t"),
    [
        ("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2", [0.2, 2], 5),
        ("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2", [0.2, 2], 1000),
        ("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2", [0.2, 2], 1e-3),
        ("x*log(x) + y*log(y)", "1e6*((1 - x)^2 + (y - x)^2)", [0.2, 2], 1e-5),
        ("(x^2 + y^2)/2", "(x^2 + 1e4*y^2)/2", [1, 1], 2),
        ("-log(x) - log(y)", "(x - 1e-6)^2*1e12 + (y - 2e-6)^2*1e12", [3e-6, 1e-6], 3),
        ("log(1 + exp(x) + exp(y))", "(x - 1)^2 + x*y + y^2", [0, 1], 1),
        ("w*log(w) + (1 - w)*log(1 - w)", "(w - 0.9)^2", [1e-9], 30),
        ("w^6 + w^2", "cos(w)", [0.3], 10),
    ],
)
def test_first_order_with_steps_that_suit(potential, objective, w0, t):
    study = fo.compare(fo.Problem(potential, objective), w0, t)
    for name in (MD, NGD):
        assert study.order[name] == pytest.approx(1, abs=0.05)
        assert study.converges[name]
        assert not study.exact[name]
        assert np.isfinite(study.error[name]).all()
        assert study.predicted[name][-1] == pytest.approx(study.error[name][-1], rel=0.02)


@pytest.mark.parametrize("at", ["sup", "final"])
@pytest.mark.parametrize(
    ("norm", "distance"),
    [
        (1, lambda flow, w: abs(flow - w).sum(axis=1)),
        (2, lambda flow, w: np.hypot(*(flow - w).T)),
        (np.inf, lambda flow, w: abs(flow - w).max(axis=1)),
        ("bregman", lambda flow, w: np.sqrt(2 * abs(flow * np.log(flow / w) - flow + w).sum(axis=1))),
        ("objective", lambda flow, w: abs((flow - w) @ [1, 2])),
    ],
)
def test_errors_are_taken_at_equal_times(norm, distance, at):
    """The horizon is no multiple of the steps, and the steps do not halve."""
    step, t, rates = np.array([0.03, 0.011, 0.007, 0.0009]), 2.5, np.array([1, 2])
    study = fo.compare(fo.Problem("x*log(x) + y*log(y)", "x + 2*y"), [1, 1], t, step=step, norm=norm, at=at)
    for size, error in zip(step, study.error[NGD], strict=True):
        times = np.append(np.arange(0, t, size), t)
        iterates = np.cumprod(1 - np.diff(times)[:, None] * rates, axis=0)
        distances = distance(np.exp(-times[1:, None] * rates), iterates)
        assert error == pytest.approx(distances.max() if at == "sup" else distances[-1], rel=1e-6)
    assert study.order[NGD] == pytest.approx(1, abs=0.05)
    assert study.predicted[NGD][-1] == pytest.approx(study.error[NGD][-1], rel=0.02)
    assert (study.exact[MD], study.order[MD], study.converges[MD]) == (True, None, True)


def test_points_near_the_reference_are_left_out(valley):
    scheme = fo.RungeKutta("rk4", "primal")
    study = fo.compare(valley, [0.2, 2], 1, schemes=scheme, step=2.0 ** -np.arange(6, 17))
    assert study.error[scheme.name][-1] < 1e-11
    assert study.order[scheme.name] == pytest.approx(4, abs=0.1)


def test_coarse_steps_do_not_bend_the_fit(valley):
    study = fo.compare(valley, [0.2, 2], 5, step=[0.5, 0.06, 0.04, 0.02, 0.001, 0.0007, 0.0003])
    assert study.order == pytest.approx({MD: 1, NGD: 1}, abs=0.05)
    assert np.isnan(study.error[NGD][0])
    assert "broke down at step 0.06 (left_domain) and at 1 larger" in str(study)
    assert fo.compare(valley, [0.2, 2], 5, step=[0.05, 0.04, 0.03], schemes=NGD).order == {NGD: None}


def test_a_scheme_that_follows_another_flow():
    problem = fo.Problem("(x^2 + y^2)/2", "-y", fo.Ball(1))
    study = fo.compare(problem, [1, 0], 3, schemes=[MD, "dual_averaging"])
    assert study.order == {MD: pytest.approx(1, abs=0.05), "dual_averaging": None}
    assert study.converges == {MD: True, "dual_averaging": False}
    assert "does not converge" in str(study)


def test_a_start_at_rest():
    study = fo.compare(fo.Problem(ENTROPY, "(w - 1)^2"), 1, 5)
    assert study.exact == {MD: True, NGD: True}
    study.plot().figure.canvas.draw()


def test_a_start_at_rest_that_projection_rounds():
    study = fo.compare(fo.Problem(fo.potentials.entropy(), "sum(w^2)", fo.Simplex()), np.ones(3) / 3, 5)
    assert study.exact == {MD: True, NGD: True}


def test_a_batch_of_starts(valley):
    w0 = np.random.default_rng(0).uniform(0.5, 1.5, (3, 4, 2))
    study = pickle.loads(pickle.dumps(fo.compare(valley, w0, 1)))
    alone = fo.compare(valley, w0[2, 1], 1, step=study.step)
    assert study.error[MD].shape == study.predicted[MD].shape == (3, 4, len(study.step))
    np.testing.assert_allclose(study.error[MD][2, 1], alone.error[MD], rtol=1e-6)
    assert study[2, 1].order == pytest.approx(alone.order)
    assert study.order == pytest.approx({MD: 1, NGD: 1}, abs=0.05)
    assert len(study.table()) == 2 * 12 * len(study.step)


def test_more_starts_than_are_taken_at_once():
    w0 = np.linspace(0.5, 2, 3000)[:, None]
    study = fo.compare(fo.Problem(ENTROPY, "w"), w0, 1, step=[0.001, 0.002], schemes=NGD)
    np.testing.assert_allclose(study.error[NGD], w0 * (np.exp(-1) - (1 - study.step) ** (1 / study.step)), rtol=1e-7)


def test_the_table_and_the_summary(valley):
    study = fo.compare(valley, [0.2, 2], 1, step=[0.004, 0.002, 0.001], schemes=[MD, "heun_dual"])
    table = study.table().set_index(["scheme", "step"])
    assert list(table) == ["error", "slope", "status", "gradients", "seconds"]
    assert table.loc[("heun_dual", 0.001), "gradients"] == 2000
    assert table.loc[("heun_dual", 0.001), "slope"] == pytest.approx(2, abs=0.1)
    factor = study.error[MD][-1] / study.error["heun_dual"][-1]
    assert f"heun_dual is closer to the flow than mirror_descent, by a factor of {factor:.3g}" in str(study)


def test_a_factor_in_the_thousands_is_written_out(valley):
    study = fo.compare(valley, [0.2, 2], 1, step=[1e-4], schemes=[MD, "heun_dual"])
    factor = study.error[MD][0] / study.error["heun_dual"][0]
    assert f"by a factor of {round(factor, -1):,.0f}." in str(study)


@pytest.mark.parametrize("against", ["step", "gradients"])
@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_the_labels_of_a_short_axis_keep_apart(against, count):
    study = fo.compare(fo.Problem(ENTROPY, "(w - 1)^2/2"), 0.2, 2, step=0.04 / 2 ** np.arange(count))
    ax = study.plot(against, predicted=False)
    ax.figure.canvas.draw()
    low, high = ax.get_xlim()
    labels = [text for text in ax.get_xticklabels(which="both") if low <= text.get_position()[0] <= high]
    boxes = [text.get_window_extent() for text in labels if text.get_text()]
    assert len(boxes) >= 2
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.parametrize("against", ["step", "time", "gradients", "seconds"])
def test_pictures(valley, against):
    study = fo.compare(valley, [0.2, 2], 5)
    ax = plt.figure().add_subplot()
    assert study.plot(against, ax=ax) is ax
    assert against.rstrip("s") in ax.get_xlabel()
    assert "distance" in ax.get_ylabel()
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert legend[0].startswith("mirror descent: slope 1.0" if against == "step" else "mirror descent")
    assert np.nanmax(ax.lines[0].get_ydata()) == pytest.approx(study.error[MD][0])


@pytest.fixture(scope="module")
def noisy():
    data = {"z": np.random.default_rng(0).normal(1, 0.3, 200)}
    return fo.Problem(ENTROPY, fo.Objective("(w - z)^2/2", data=data))


def test_stochastic_orders(noisy):
    study = fo.compare(noisy, 0.2, 4, batch_size=1, repeats=20_000, seed=0, step=2.0 ** -np.arange(2, 9))
    for name in (MD, NGD):
        assert study.order[name] == pytest.approx(0.5, abs=0.05)
        assert study.mean_order[name] == pytest.approx(1, abs=0.15)
        assert study.spread[name][-1] == pytest.approx(study.predicted_spread[name][-1], rel=0.02)
        assert abs(study.error[name][-1] - study.predicted[name][-1]) < 4 * study.standard_error[name][-1]
    assert "mean_error" in study.table()
    assert "± 0.01; its mean" in str(study)
    assert "mean" in study.plot().get_legend().get_texts()[1].get_text()


def test_no_order_is_fitted_to_sampling_noise(noisy):
    study = fo.compare(noisy, 1, 1, batch_size=1, repeats=50, seed=0, step=2.0 ** -np.arange(6, 11))
    assert study.mean_order == {MD: None, NGD: None}


def test_a_flow_that_blows_up_is_no_reference():
    with pytest.raises(ValueError, match="ends at t = 1"):
        fo.compare(fo.Problem("-log(w)", "-w"), 1, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t": np.inf}, "finite"),
        ({"t": 0}, "positive"),
        ({"step": [0.1, -1]}, "positive"),
        ({"step": [0.1, 0.1]}, "differ"),
        ({"norm": 0.5}, "bregman"),
        ({"at": "end"}, "final"),
        ({"schemes": [MD, MD]}, "name="),
        ({"repeats": 10}, "batch_size"),
        ({"batch_size": 1}, "data"),
    ],
)
def test_bad_arguments(valley, options, message):
    with pytest.raises(ValueError, match=message):
        fo.compare(valley, **{"w0": [1, 2], "t": 1, **options})


@pytest.mark.parametrize("step", [None, 2.0 ** -np.arange(3, 9)])
def test_an_order_is_found_when_rounding_comes_before_the_slopes_agree(step):
    problem = fo.Problem("-log(x) - log(y) - log(2 - x - y)", "(x - 0.8)^2 + 2*(y - x^2)^2")
    study = fo.compare(problem, [0.1, 0.7], 2, step=step, schemes=["rk4_dual"])
    assert study.order["rk4_dual"] == pytest.approx(4, abs=0.05)


def test_the_seconds_leave_out_the_compilation_that_a_long_run_starts(monkeypatch):
    from flowopt.kernels.cache import functions_in_use

    # A clock that ticks only when a kernel is compiled or loaded.
    monkeypatch.setattr("flowopt.studies.comparison.measure.perf_counter", functions_in_use)
    study = fo.compare(fo.Problem(ENTROPY, "w^2 + w^4/7"), 1.0, 1, step=[0.1, 2.0**-21], schemes=[MD], at="final")
    assert study.table().seconds.tolist() == [0, 0]


@pytest.mark.parametrize(("potential", "t"), [("-log(w)", 0.99), ("w*log(w)", 500)])
def test_the_rounding_of_theta_is_rounding(potential, t):
    assert fo.compare(fo.Problem(potential, "-w"), 1, t, step=t / 2.0 ** np.arange(2, 14), schemes=MD).exact[MD]


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_distances_neither_overflow_nor_underflow(size):
    study = fo.compare(fo.Problem("w^2/2", "w^2/2"), size, 1, step=[0.5], at="final", schemes=MD)
    assert study.error[MD] / size == pytest.approx(np.exp(-1) - 0.25)


def test_an_order_is_found_when_the_cost_comes_before_the_slopes_agree():
    study = fo.compare(fo.Problem("w^2/2", "w^2/2"), 1, 5, step=[1.2, 0.6, 0.3, 0.15], schemes=MD)
    assert study.order[MD] == pytest.approx(1, abs=0.05)


def test_one_pass_takes_the_steps_that_the_rows_allow():
    noisy = fo.Objective("(w - z)^2/2", data={"z": np.random.default_rng(0).normal(1, 0.3, 200)})
    study = fo.compare(fo.Problem("w*log(w)", noisy), 0.2, 4, batch_size=1, sampling="one_pass", repeats=2)
    assert study.step[-1] == 4 / 128


def test_endless_steps_are_refused(valley):
    with pytest.raises(ValueError, match="too small"):
        fo.compare(valley, [1, 2], 5, step=[0.1, 1e-12])


def test_shuffling_is_followed_over_enough_epochs_to_show_its_order():
    noisy = fo.Objective("(w - z)^2/2", data={"z": np.random.default_rng(0).normal(1, 0.3, 100)})
    study = fo.compare(fo.Problem("w*log(w)", noisy), 0.2, 4, schemes=MD, batch_size=1, sampling="shuffle", seed=1)
    assert study.order[MD] == pytest.approx(1, abs=0.05)


EUCLID = "(x^2 + y^2)/2"


@pytest.mark.parametrize(
    ("objective", "w0", "t", "options"),
    [
        # The start is a rounding away from the top of a hill, which the flow leaves at about t = 36.
        ("cos(x) + y^2", [2 * np.pi, 1], 50, {}),
        ("cos(x) + y^2", [2 * np.pi, 0], 50, {}),
        ("sin(x) + y", [np.pi / 2, 0], 60, {"step": [0.1, 0.01]}),
        # The whole motion is 400 roundings.
        ("(x - 1e13)^2/2 + y", [1e13 + 1, 0], 2, {}),
        # All runs end on the minimizer, by other ways than the flow's.
        ("(x - 1)^2 + (y - 1)^2", [2, 3], 50, {"at": "final"}),
        # All that moves is far below the reference's absolute tolerance.
        ("(x - 1e-20)^2/2 + (y - 1)^2/2", [3e-20, 1], 2, {}),
        # The error in y is lost beside the rounding of x.
        ("-1e14*x + (y - 1)^2/2", [1e14, 0], 2, {}),
    ],
)
def test_there_is_no_verdict_where_the_reference_cannot_resolve_the_error(objective, w0, t, options):
    study = fo.compare(fo.Problem(EUCLID, objective), w0, t, **options)
    assert (study.exact[MD], study.order[MD], study.converges[MD]) == (False, None, None)
    assert np.all(study.error[MD] <= 10 * study.resolution)
    assert "no verdict: the reference cannot resolve" in str(study)
    assert "close" not in str(study)


@pytest.mark.parametrize(("objective", "x"), [("(x - 1e13)^2/2", 1e13), ("cos(x)", 0)])
def test_a_coordinate_at_rest_hides_no_error_of_another(objective, x):
    study = fo.compare(fo.Problem(EUCLID, f"{objective} + (y - 1)^2/2"), [x, 0], 2)
    for step, error in zip(study.step, study.error[MD], strict=True):
        k = np.arange(2 / step + 1)
        assert error == pytest.approx(np.abs(np.exp(-k * step) - (1 - step) ** k).max())
    assert (study.exact[MD], study.order[MD]) == (False, pytest.approx(1, abs=0.02))


def test_exactness_is_judged_for_each_start_and_coordinate():
    study = fo.compare(fo.Problem(EUCLID, "x + y^2/2"), [[1, 0], [1, 1e-30], [1, 1]], 1)
    assert [study[i].exact[MD] for i in range(3)] == [True, False, False]
    assert not study.exact[MD]


@pytest.mark.parametrize("seed", range(6))
def test_verdicts_do_not_depend_on_the_origin_or_the_unit(seed):
    rng = np.random.default_rng(seed)
    unit = 10 ** rng.uniform(-9, 9)
    params = {"s": unit, "c": unit * 10 ** rng.uniform(0, 6)}
    entropy = "(w - c)/s*log((w - c)/s)"
    for objective, exact in (("(w - c)/s", [MD, "heun_dual"]), ("log((w - c)/s)", [NGD]), ("((w - c)/s - 2)^2", [])):
        problem = fo.Problem(entropy, objective, params=params)
        study = fo.compare(problem, params["c"] + unit, 0.5, schemes=[MD, NGD, "heun_dual"])
        for name, order in ((MD, 1), (NGD, 1), ("heun_dual", 2)):
            assert study.exact[name] == (name in exact)
            assert study.order[name] == (None if name in exact else pytest.approx(order, abs=0.05))


RALSTON = (
    [[0, 0, 0, 0], [0.4, 0, 0, 0], [0.29697761, 0.15875964, 0, 0], [0.21810040, -3.05096516, 3.83286476, 0]],
    [0.17476028, -0.55148066, 1.20553560, 0.17118478],
)
KUTTA = [[0, 0, 0], [0.5, 0, 0], [-1, 2, 0]], [0.16666667, 0.66666667, 0.16666666]
MISTYPED = [[0, 0], [1.01, 0]], [0.5, 0.5]


@pytest.mark.parametrize("step", [None, 2.0 ** -np.arange(1, 15)])
@pytest.mark.parametrize(("tableau", "order"), [(RALSTON, 4), (KUTTA, 3), (MISTYPED, 1)])
def test_rounded_weights_keep_their_order_and_wrong_ones_do_not(tableau, order, step):
    scheme = fo.RungeKutta(tableau, "primal")
    study = fo.compare(fo.Problem("x^2/2", "-cos(x)"), 2, 3, schemes=scheme, step=step)
    assert study.order[scheme.name] == pytest.approx(order, abs=0.05)


def test_a_study_keeps_its_own_inputs():
    w0, step = np.array([1.0]), np.array([0.002, 0.001])
    study = fo.compare(fo.Problem("w^2/2", "w^2/2"), w0, 1, step=step)
    w0 *= 5
    step *= 3
    assert study.predicted[MD] == pytest.approx(np.array([0.002, 0.001]) / (2 * np.e), rel=1e-4)


def test_namesakes_are_told_apart_by_their_parameters():
    bowl, schemes = fo.Problem("w^2/2", "w^2/2"), [fo.schemes.heavy_ball(0.1), fo.schemes.heavy_ball(0.2)]
    study = fo.compare(bowl, 1, 1, schemes=schemes, step=[0.004, 0.002, 0.001], at="final")
    study, names = pickle.loads(pickle.dumps(study)), ["heavy_ball (beta = 0.1)", "heavy_ball (beta = 0.2)"]
    assert [scheme.name for scheme in schemes] == ["heavy_ball"] * 2
    assert list(study.order) == list(study.table()["scheme"].unique()) == names
    for name, beta in zip(names, [0.1, 0.2], strict=True):
        w, v = 1.0, 0.0
        for _ in range(1000):
            w += (v := beta * v - 0.001 * w)
        error = abs(w - np.exp(-1 / (1 - beta)))
        assert study.error[name][-1] == pytest.approx(error, rel=1e-5)
        assert study.predicted[name][-1] == pytest.approx(error, rel=0.01)
        assert name in repr(study)
    for against in ("step", "time", "gradients"):
        lines = study.plot(against).get_legend_handles_labels()
        assert [text.split(":")[0] for text in lines[1][:2]] == [name.replace("_", " ") for name in names]
        assert lines[0][0].get_color() != lines[0][1].get_color()


def test_a_namesake_of_a_built_in_scheme_is_pickled():
    schemes = ["proximal_point", fo.Scheme("theta -= step*grad(w)", name="proximal_point")]
    study = fo.compare(fo.Problem("w^2/2", "w^2/2"), 1, 1, schemes=schemes, step=[0.1])
    assert list(pickle.loads(pickle.dumps(study)).predicted) == ["proximal_point", "proximal_point (2)"]


def test_an_index_must_select_a_start():
    study = fo.compare(fo.Problem("w^2/2", "w^2/2"), [[1], [2]], 1, step=[0.1])
    with pytest.raises(IndexError, match="no start"):
        study[0:0]
