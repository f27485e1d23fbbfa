import ast
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted((ROOT / "scripts").glob("*.py"))
MD, NGD = "mirror_descent", "natural_gradient"


@pytest.fixture
def quick(tmp_path, monkeypatch):
    """Run a script, and give its table and its variables."""

    def run(name):
        path = str(ROOT / "scripts" / f"{name}.py")
        monkeypatch.setattr("sys.argv", [path, "--quick", "--out", str(tmp_path)])
        names = runpy.run_path(path, run_name="__main__")
        assert plt.imread(tmp_path / f"{name}.png").std() > 0
        assert all(ax.has_data() for ax in names["figure"].axes)
        return pd.read_csv(tmp_path / f"{name}.csv"), names

    yield run
    plt.close("all")


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_each_has_help_a_test_and_a_line_in_the_docs(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(script), "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert ast.get_docstring(ast.parse(script.read_text(encoding="utf-8"))) in capsys.readouterr().out
    assert f"test_{script.stem}" in globals()
    assert script.name in (ROOT / "docs" / "scripts.md").read_text(encoding="utf-8")


def test_orders(quick):
    table, _ = quick("orders")
    assert table.geometry.nunique() == 3
    declared = table.scheme.map({MD: 1, NGD: 1, "heun_dual": 2, "rk4_dual": 4})
    np.testing.assert_allclose(table.order, declared, atol=0.1)
    euclidean = table.set_index(["geometry", "scheme"]).constant["Euclidean"]
    assert euclidean[MD] == pytest.approx(euclidean[NGD])


def test_work_precision(quick):
    table, names = quick("work_precision")

    def gradient(w):
        x, y = w.reshape(2, -1)
        return np.append(2 * (x - 1) - 20 * x * (y - x**2), 10 * (y - x**2))

    w = names["starts"].T.ravel()
    flow = solve_ivp(lambda t, w: -w * gradient(w), (0, 1), w, "DOP853", rtol=1e-11, atol=1e-13).y[:, -1]
    for _ in range(128):
        w = w * np.exp(-gradient(w) / 128)
    error = table.set_index(["scheme", "gradients"]).error
    assert error[MD, 128] == pytest.approx(np.linalg.norm(w - flow) / np.sqrt(len(w) / 2))
    assert error["rk4_dual", 2048] < error["heun_dual", 2048] / 10 < error[MD, 2048] / 100


def test_stability(quick):
    table, _ = quick("stability")
    np.testing.assert_allclose(table.critical_step, 2)
    stable = table[table.step < 1.99]
    np.testing.assert_allclose(stable.lyapunov, np.log(stable.step - 1), atol=1e-4)
    # Where the Ricker map and the logistic map turn chaotic.
    chaos = table[table.lyapunov > 0.01].groupby("scheme").step.min()
    assert chaos.to_dict() == pytest.approx({MD: 2.6924, NGD: 2.5699}, abs=0.01)


def test_implicit_bias(quick):
    table, names = quick("implicit_bias")
    X, y = names["X"], names["y"]

    # The limit is beta sinh(X' u), for the u that solves the dual problem.
    def dual(u):
        return 0.1 * np.cosh(u @ X).sum() - u @ y, 0.1 * X @ np.sinh(u @ X) - y

    u = minimize(dual, np.zeros(len(y)), jac=True, tol=1e-10).x
    norm = table.set_index(["method", "beta"]).l1_norm
    assert [norm["flow", 0.1], norm[MD, 0.1]] == pytest.approx([0.1 * abs(np.sinh(u @ X)).sum()] * 2, rel=1e-5)
    assert table.residual.max(skipna=False) < 1e-8
    assert ((table.from_projection > 1e-7) == (table.method == NGD)).all()


def test_stochastic_orders(quick):
    table, _ = quick("stochastic_orders")
    np.testing.assert_allclose(table.order, table.sampling.map({"uniform": 0.5, "shuffle": 1}), atol=0.07)
    np.testing.assert_allclose(table.mean_order, 1, atol=0.1)


def test_sgd_and_erm(quick):
    from sklearn.linear_model import LogisticRegression

    table, names = quick("sgd_and_erm")
    X, y, m = names["X"], names["y"], 256

    def fit(rows, C):
        return (
            LogisticRegression(C=C, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
            .fit(X[rows], y[rows])
            .coef_[0]
        )

    def risk(w):
        return np.logaddexp(0, -y * (X @ w)).mean()

    best = fit(slice(None), 1e12)
    samples = [np.random.default_rng([m, seed]).integers(len(y), size=m) for seed in range(4)]
    risks = [risk(fit(rows, np.linalg.norm(best) / (2 * np.sqrt(m)))) for rows in samples]
    excess = table.set_index(["m", "method"]).excess[m]
    assert excess["rerm"] == pytest.approx(np.mean(risks) - risk(best), rel=1e-5)
    assert excess["erm"] < excess["sgd"] < excess["rerm"]
    assert table.excess.between(0, table.bound).all()


def test_sample_complexity(quick):
    table, _ = quick("sample_complexity")
    samples = table.set_index(["d", "geometry"]).samples[256]
    # The best Euclidean step is Kaczmarz's, 1/d, which multiplies the expected risk by 1 - 1/d.
    assert samples["Euclidean"] == pytest.approx(np.log(0.01) / np.log(1 - 1 / 256), rel=0.12)
    assert (samples.drop("Euclidean") < samples["Euclidean"] / 3).all()


def test_regret(quick):
    table, _ = quick("regret")
    # After playing 0, the leader loses 1 in each round, and the best fixed point gains 1/2 in all.
    misled = table[(table.rule == "ftl") & table.game.str.startswith("alternating")]
    assert len(misled) == 4
    np.testing.assert_allclose(misled.regret, (misled.m - 0.5) / misled.m)
    assert (table[table.rule == "btl"].regret <= 0).all()
    safe = table[table.rule != "ftl"]
    assert (safe.regret <= 1 / np.sqrt(safe.m)).all()


def test_momentum(quick):
    table, names = quick("momentum")
    # In each step of gradient descent, x^2 - y^2 shrinks by the factor 1 - (step * residual)^2.
    (x, y), step = names["start"], names["stride"]
    for _ in range(round(names["horizon"] / step)):
        x, y = x - step * (x * y - 1) * y, y - step * (x * y - 1) * x
    plain, beta = names["start"] ** 2 @ [1, -1] - (x**2 - y**2), table.beta
    factor = np.where(table.scheme == "heavy_ball", 1 + beta, 1 - beta + 2 * beta**2) / (1 - beta)
    np.testing.assert_allclose(table.measured, plain * factor, rtol=0.01)
    np.testing.assert_allclose(table.predicted, table.measured, rtol=0.02)


def test_diagonal_network(quick):
    table, names = quick("diagonal_network")
    X, truth = names["X"], names["truth"]
    plain, sampled = (table[table.method == method] for method in ("gradient descent", "SGD"))
    step, u = plain.step.iloc[-1], np.full(len(truth), names["alpha"])
    v = u
    for _ in range(round(names["horizon"] / step)):
        slope = 2 * X.T @ X @ (u**2 - v**2 - truth) / len(X)
        u, v = u * (1 - step * slope), v * (1 + step * slope)
    assert plain.distance.iloc[-1] == pytest.approx(np.linalg.norm(u**2 - v**2 - truth), rel=1e-3)
    assert plain.distance.is_monotonic_increasing and sampled.distance.is_monotonic_decreasing
    assert table.loss.max() < 1e-5
