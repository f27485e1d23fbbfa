"""Typed schemes, against plain NumPy loops."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import flowopt as fo
from flowopt import schemes
from flowopt.kernels.cache import functions_in_use

CENTRE = np.array([0.7, 1.4, 0.3])


def gradient(w):
    return w - CENTRE + 0.2 * w.sum(axis=-1, keepdims=True)


VECTOR = fo.Objective("sum((w - c)^2)/2 + sum(w)^2/10", params={"c": CENTRE})
NAMED = "((x - 0.7)^2 + (y - 1.4)^2 + (z - 0.3)^2)/2 + (x + y + z)^2/10"
FUNCTIONS = fo.Objective.from_functions(lambda w: ((w - CENTRE) ** 2).sum() / 2 + w.sum() ** 2 / 10, gradient)


def newton_inverse(theta):
    w = np.zeros_like(theta)
    for _ in range(40):
        w -= (w + w**3 + np.exp(w) - theta) / (1 + 3 * w**2 + np.exp(w))
    return w


# For each: the problem, its mirror map, and the inverse of that with the projection.
SETTINGS = {
    "vector": (fo.Problem("sum(w*log(w) - w)", VECTOR), np.log, np.exp),
    "named": (fo.Problem("x*log(x) + y*log(y) + z*log(z) - x - y - z", NAMED), np.log, np.exp),
    "mixed": (fo.Problem("sum(w*log(w) - w)", NAMED), np.log, np.exp),
    "simplex": (fo.Problem("sum(w*log(w) - w)", VECTOR, fo.Simplex()), np.log, lambda z: softmax(z, axis=-1)),
    "box": (fo.Problem("sum(w^2)/2", VECTOR, fo.Box(0.05, 0.8)), np.positive, lambda z: z.clip(0.05, 0.8)),
    "functions": (fo.Problem("sum(w*log(w) - w)", FUNCTIONS), np.log, np.exp),
    "numerical": (fo.Problem("sum(w^2/2 + w^4/4 + exp(w))", VECTOR), lambda w: w + w**3 + np.exp(w), newton_inverse),
}


def loop(name, w, sizes, dual, primal, grad=gradient):
    v, m, z, previous, t, points = 0, 0, dual(w), None, 0, [w]
    for k, h in enumerate(sizes, start=1):
        theta = dual(w)
        if name == "accelerated":
            a = 3 * h / (t + 3 * h)
            z = z - h**2 * grad((1 - a) * w + a * primal(z)) / a
            w = (1 - a) * w + a * primal(z)
        else:
            g = grad(primal(theta + 0.9 * v) if name == "nesterov" else w)
            if name == "adam":
                m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
                move = -h * m / (1 - 0.9**k) / (np.sqrt(v / (1 - 0.999**k)) + 1e-8)
            elif name == "optimistic":
                move, previous = -h * (2 * g - (g if previous is None else previous)), g
            else:
                move = v = 0.9 * v - h * g
            w = primal(theta + move)
        t = t + h
        points.append(w)
    return np.stack(points, axis=-2)


NAMES = ["heavy_ball", "nesterov", "accelerated", "optimistic", "adam"]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", NAMES)
def test_the_catalogue_matches_plain_loops(name, setting):
    problem, *maps = SETTINGS[setting]
    random = np.random.default_rng(0)
    for shape in [(), (131,)] if setting != "functions" else [(3,)]:
        w0, step = 0.1 + 0.7 * random.dirichlet([1, 1, 1], shape), random.uniform(0.01, 0.05, shape)
        truth = loop(name, w0, [step[..., None]] * 30, *maps)
        np.testing.assert_allclose(fo.run(problem, name, w0, step, steps=30).w, truth, atol=1e-12)
        np.testing.assert_allclose(
            fo.run(problem, name, w0, step, steps=30, save=7).w[..., -1, :], truth[..., -1, :], atol=1e-12
        )


@pytest.mark.parametrize("name", NAMES)
def test_schedules_and_a_shortened_last_step(name):
    (problem, *maps), w0 = SETTINGS["named"], np.array([0.2, 0.5, 0.3])
    sizes = 0.1 / np.sqrt(np.arange(1, 21))
    np.testing.assert_allclose(fo.run(problem, name, w0, "0.1/sqrt(k)", steps=20).w, loop(name, w0, sizes, *maps))
    ends = fo.run(problem, name, w0, [0.1, 0.03, 0.25], t=0.5, save="last").final
    for end, sizes in zip(ends, [[0.1] * 5, [0.03] * 16 + [0.02], [0.25] * 2], strict=True):
        np.testing.assert_allclose(end, loop(name, w0, sizes, *maps)[-1])


@pytest.mark.parametrize("name", ["heavy_ball", "nesterov", "adam"])
def test_each_step_sees_its_own_sample(name):
    rows = np.random.default_rng(0).normal(size=(12, 2))
    problem = fo.Problem("sum(w^2)/2", fo.Objective("sum((w - a)^2)/2", data={"a": rows}))
    batches = iter(rows.reshape(6, 2, 2).mean(axis=1))
    truth = loop(name, np.ones(2), [0.1] * 6, np.positive, np.positive, lambda w: w - next(batches))
    np.testing.assert_allclose(fo.run(problem, name, [1, 1], 0.1, batch_size=2, sampling="one_pass").w, truth)


def test_states_have_histories_and_a_breakdown_spares_the_other_runs():
    rule = "g = grad(w); v = v/2 - step*g; theta = theta + v; total = total + dot(g, g)"
    scheme, problem = fo.Scheme(rule, state={"v": 0, "total": 0}), fo.Problem("-log(w)", "-w")
    with pytest.warns(fo.RunWarning):
        run = fo.run(problem, scheme, np.resize([0.1, 5], 140)[:, None], 0.1, steps=6)
    good, bad = pickle.loads(pickle.dumps(run))[::2], run[1::2]
    np.testing.assert_allclose(good.state["v"][:, 1:], np.diff(good.dual, axis=1))
    np.testing.assert_array_equal(good.state["total"], np.tile(np.arange(7), (70, 1)))
    assert (bad.status == "left_domain").all()
    assert np.isnan(bad.state["v"][:, -1]).all()


def test_entropic_acceleration_converges_like_the_inverse_square():
    best = np.random.default_rng(0).dirichlet(np.ones(200))
    weights = np.geomspace(1e-6, 1, 200)
    problem = fo.Problem(
        "sum(w*log(w))", fo.Objective("sum(c*(w - a)^2)/2", params={"a": best, "c": weights}), fo.Simplex()
    )
    run = fo.run(problem, "accelerated", np.full(200, 1 / 200), 0.9, steps=3000)
    assert (run.value[1:] <= 9 * (best @ np.log(200 * best)) / run.t[1:] ** 2).all()
    assert run.value[-1] < fo.mirror_descent(problem, run.w[0], 1, steps=3000).value[-1] / 100


def test_the_maps_of_the_language():
    w0, v = np.array([0.5, 2.0]), np.array([1.0, -3.0])
    expected = {
        "value(w)": (w0**3).sum(),
        "hess(w, v)": 6 * w0 * v,
        "dual(2*w)": -1 / (2 * w0),
        "primal(2*theta)": w0 / 2,
        "solve(w, v)": w0**2 * v,
        "third(w, v, w)": -2 * v / w0**2,
        "norm(v)*k + t + step": 10**0.5 + 0.5,
    }
    for problem in fo.Problem("-sum(log(w))", "sum(w^3)"), fo.Problem("-log(x) - log(y)", "x^3 + y^3"):
        for formula, truth in expected.items():
            scheme = fo.Scheme(f"s = {formula}; w = w/2", state={"s": 0}, params={"v": v})
            np.testing.assert_allclose(fo.run(problem, scheme, w0, 0.5, steps=1).state["s"][1], truth)


def test_a_rule_in_w_runs_under_a_metric_and_one_in_theta_does_not():
    problem = fo.Problem(fo.Metric([["2", "1"], ["1", "1 + x^2"]], variables="x y"), "x + y^2")
    run = fo.run(
        problem, fo.Scheme("v = v/2 + solve(w, grad(w)); w = w - step*v", state={"v": 2}), [1, 1], 0.1, steps=1
    )
    np.testing.assert_allclose(run.final, 0.9 - 0.1 * np.linalg.solve([[2, 1], [1, 2]], [1, 2]))
    with pytest.raises(ValueError, match="a Metric has none"):
        fo.run(problem, "heavy_ball", [1, 1], 0.1, steps=1)


def test_other_parameters_compile_nothing():
    problem, scheme = SETTINGS["vector"][0], schemes.heavy_ball()
    fo.run(problem, scheme, CENTRE, 0.1, steps=3)
    plain, ready = fo.mirror_descent(problem, CENTRE, 0.1, steps=3), functions_in_use()
    np.testing.assert_allclose(fo.run(problem, scheme.with_params(beta=0), CENTRE, 0.1, steps=3).w, plain.w)
    assert functions_in_use() == ready
    assert scheme.params == {"beta": 0.9}


def test_a_rule_keeps_its_own_arrays():
    scheme = fo.Scheme("w = w - step*rates*grad(w)", params={"rates": (rates := np.array([1.0, 3.0]))})
    rates[:] = 0
    with pytest.raises(ValueError, match="read-only"):
        scheme.params["rates"][:] = 0
    np.testing.assert_array_equal(fo.run(fo.Problem("x^2 + y^2", "x + y"), scheme, [0, 0], 1, steps=1).final, [-1, -3])


def test_labelled_arrays_follow_the_variables_through_a_pickle():
    scheme = fo.Scheme("w = w - step*rates*grad(w)", params={"rates": pd.Series({"y": 3, "x": 1})})
    run = fo.run(fo.Problem("x^2 + y^2", "x + y"), pickle.loads(pickle.dumps(scheme)), [0, 0], 1, steps=1)
    np.testing.assert_array_equal(run.final, [-1, -3])


@pytest.mark.parametrize(
    "rule",
    [
        "theta = theta - step*grad(w);",
        "\n  # descend; at once\r\n  theta -= step*grad(w)  # plain\r\n",
        "theta = theta - step*(\n    grad(w)\n)",
        "θ = θ \N{MINUS SIGN} step·grad(w)",
    ],
)
def test_rules_as_people_type_them(rule):
    np.testing.assert_allclose(fo.run(fo.Problem("w^2/2", "w^2/2"), fo.Scheme(rule), 8, 0.5, steps=3).final, 1)


@pytest.mark.parametrize(
    ("rule", "state", "message"),
    [
        ("theta = theta - eta*grad(w)", {}, r"'eta' is not known.*called step(.|\n)*theta - eta"),
        ("v = v/2 - grad(w); theta = theta + v", {}, r"'v' is read before it is set.*state="),
        ("s = grad(w); theta = theta - s", {"s": "value(w)"}, "puts a vector in 's'"),
        ("g = grad(w)", {}, "never moves the point"),
        ("theta = theta", {}, "never moves the point"),
        ("theta = theta - gradient(w)", {}, "not a function.*grad"),
        ("theta = theta - grad(1)", {}, "takes vectors"),
        ("theta = theta - hess(w)", {}, r"hess\(w, v\)"),
        ("step = 1; w = w/2", {}, "cannot be set"),
        ("theta' = -grad(w)", {}, "use Dynamics"),
        ("w = w/2", {"k": 0}, "own meaning"),
        ("w = w/2", {"v": "u"}, "'u' is not known"),
        ("w = __import__('os').getpid()", {}, "."),
        ("w = w/2;" * 1000, {}, "limit"),
        ("", {}, "."),
        ("x = x - step*grad(x)", {}, "call it w"),
        ("w += randn()", {}, r"noise\(\)"),
        ("if k > 3: w = w/2", {}, "where"),
        ("w -= mod(k)*w", {}, r"mod\(a, b\)"),
    ],
)
def test_bad_rules(rule, state, message):
    with pytest.raises(fo.FormulaError, match=message) as caught:
        fo.Scheme(rule, state=state)
    assert len(str(caught.value)) < 500


def test_mangled_rules_are_read_or_refused():
    random, problem = np.random.default_rng(0), fo.Problem("sum(w^2)/2", "sum(w^4)")
    words = [
        *"()=;\n,'#+-*/^@.[]0 ",
        "w",
        "theta",
        "grad",
        "value(w)",
        "v",
        "k",
        "t",
        "step",
        "sum",
        "solve",
        "1e999",
        "%",
        "//",
        "A",
    ]
    params = {"A": np.eye(2), "r": 3, "beta": 0.5, "beta1": 0.5, "beta2": 0.5, "eps": 1}
    texts, read = [str(getattr(schemes, name)()) for name in NAMES] + ["theta' = v; v' = -r/t*v - grad(w)"], 0
    for turn in range(1500):
        text = texts[turn % len(texts)]
        for _ in range(random.integers(1, 3)):
            start = random.integers(len(text))
            text = text[:start] + random.choice(words) + text[start + random.integers(4) :]
        kind = fo.Dynamics if "theta'" in text else fo.Scheme
        try:
            typed = kind(text, state={"v": 0, "m": 0, "z": "theta", "previous": "grad(w)"}, params=params)
        except fo.FormulaError:
            continue
        assert pickle.loads(pickle.dumps(typed))._rule == typed._rule
        assert typed._repr_latex_()
        if (read := read + 1) % 5 == 0 and kind is fo.Scheme:
            assert fo.run(problem, typed, [1, 2], 0.1, steps=0).ok
    assert read > 50


def test_whole_division_and_remainders_are_exact():
    scheme = fo.Scheme(
        "a = k % 49; b = k//49; c = floor(k/n); w -= step*w", state=dict.fromkeys("abc", 0), params={"n": 7}
    )
    state, k = fo.run(fo.Problem("w^2/2", "w"), scheme, 1, 1e-3, steps=500).state, np.arange(501)
    np.testing.assert_array_equal([state[name] for name in "abc"], [k % 49, k // 49, k // 7])


def test_matrix_algebra_in_a_rule():
    K, w0 = np.array([[2.0, 1], [1, 3]]), np.array([0.5, 2])
    scheme = fo.Scheme("w -= step*det(K)*prod(w)*inv(K) @ grad(w)", params={"K": K})
    end = fo.run(fo.Problem("sum(w^2)/2", "sum(w^2)/2"), scheme, w0, 0.1, steps=1).final
    np.testing.assert_allclose(end, w0 - 0.1 * np.linalg.det(K) * w0.prod() * np.linalg.solve(K, w0))


def test_a_division_by_zero_in_the_first_step_is_named():
    with pytest.warns(fo.RunWarning, match="k is 1, t is 0"):
        fo.run(fo.Problem("w^2/2", "w^2"), fo.Scheme("w -= step*grad(w)/(1 - 0.9^t)"), 1, 0.1, steps=3)


@pytest.mark.parametrize(
    ("power", "base", "exponent"),
    [
        ("(-1)^k", -1, np.arange(1, 51)),
        ("(-0.5)^(k - 1)", -0.5, np.arange(50)),
        ("(-1)^(k // 3)", -1, np.arange(1, 51) // 3),
    ],
)
def test_a_negative_number_has_powers_of_k(power, base, exponent):
    run = fo.run(fo.Problem("w^2/2", "w"), fo.Scheme(f"w -= step*{power}*grad(w)"), 0, 1, steps=50)
    np.testing.assert_allclose(run.w[1:, 0], -np.cumsum(base**exponent), atol=1e-14)
