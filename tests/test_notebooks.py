"""Each notebook runs and gets its numbers right, and its saved copy is fit to be read without running it."""

import os
import re
from pathlib import Path
from textwrap import dedent

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from matplotlib import pyplot
from nbclient import NotebookClient

FOLDER = Path(__file__).parent.parent / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
MOST_BYTES = 400_000

# A first and a last cell are added to each notebook. The truth in the last does not come from flowopt.
FIRST = """
    import warnings
    import flowopt
    warnings.simplefilter("error", flowopt.RunWarning)
    warnings.simplefilter("error", RuntimeWarning)
"""
LAST = """
    import numpy as np
    from numpy.testing import assert_allclose
    from scipy.integrate import solve_ivp
    from scipy.optimize import brentq, minimize
"""
CHECKS = {
    "01_tour": """
        def field(t, w):
            x, y = w
            return [x * (2 * (1 - x) + 20 * x * (y - x**2)), -10 * y * (y - x**2)]

        assert_allclose(flow.final, solve_ivp(field, (0, 5), start, rtol=1e-11, atol=1e-13).y[:, -1], 1e-7)
        assert_allclose(list(study.order.values()), [1, 1, 2], atol=0.05)
    """,
    "02_your_own_potential": """
        assert_allclose(psi.inverse_gradient([np.log(3), 2]), [0.75, 0.1 * np.sinh(2)], 1e-13)
        assert_allclose(root, brentq(lambda w: np.sinh(w) + w - 3, 0, 3), 1e-11)
        assert_allclose(p_norm.conjugate(theta), np.linalg.norm(theta, 3) ** 2 / 4, 1e-10)
        assert_allclose(flow.final, [1, -0.5], atol=1e-3)
    """,
    "03_two_ways_to_freeze_a_flow": """
        assert_allclose(md.final, np.exp([-2, -4]), 1e-13)
        assert_allclose(ngd.final, [0.6**5, 0.2**5], 1e-12)
        assert study.exact == {"mirror_descent": True, "natural_gradient": False}
        assert_allclose(leap.final, [-0.75, 0.25], 1e-7)
    """,
    "04_modified_equations": """
        assert_allclose(slopes, [1, 2, 3, 4], atol=0.1)
        eta = study.step[-1]
        w, miss = start, 0
        for t in eta * np.arange(1, round(9 / eta) + 1):
            w *= np.exp(eta * (1 - w))
            miss = max(miss, abs(w - 1 / (1 + (1 / start - 1) * np.exp(-t))))
        assert_allclose(study.error["mirror_descent"][-1], miss, 1e-6)
        assert_allclose(study.predicted["mirror_descent"][-1], miss, 0.02)
    """,
    "05_step_size_and_chaos": """
        assert_allclose(logistic.doublings[:2], [2, np.sqrt(6)], 1e-6)
        for diagram in logistic, ricker:
            gaps = np.diff(diagram.doublings)
            assert_allclose(gaps[-2] / gaps[-1], 4.669202, atol=0.01)
    """,
    "06_the_simplex": """
        assert_allclose([flow.final, sliding.final, revival.final], [[0.5, 0.2, 0.3]] * 3, atol=1e-6)
        weights = start * np.exp(-0.5 * np.array([8 * (start[0] - 0.5), 0, start[2] - 0.3]))
        assert_allclose(md.w[1], weights / weights.sum(), 1e-13)
        assert sliding.w.min() == 0 < 0.04 < flow.w.min()
    """,
    "07_implicit_bias": """
        # Along the flow y = x^2, which meets x + 2y = 1 at x = 1/2.
        assert_allclose([flow.final, md.final], [[0.5, 0.25]] * 2, 1e-7)
        assert_allclose(found[0], truth, atol=0.01)
        assert_allclose(found[-1], np.linalg.lstsq(X, X @ truth)[0], atol=1e-4)
    """,
    "08_stochastic_flows": """
        rows = np.column_stack([u, np.ones_like(u)])
        field = lambda t, w: -w * (rows.T @ (rows @ w - v)) / len(v)
        assert_allclose(flow.final, solve_ivp(field, (0, 5), start, rtol=1e-11, atol=1e-13).y[:, -1], 1e-7)
        assert_allclose(study.order["mirror_descent"], 0.5, atol=0.05)
        assert_allclose(study.mean_order["mirror_descent"], 1, atol=0.15)
        assert_allclose([orders["uniform"], orders["shuffle"]], [0.5, 1], atol=0.05)
    """,
    "09_learning_and_geometry": """
        assert np.all(entropic < np.sqrt(2 * np.log(dimensions) / m))
        assert np.all(euclidean < np.sqrt(dimensions / m))
        assert euclidean[-1] > 10 * entropic[-1]
        # The leader loses 1 in each round but the first, and the best fixed point gains 1/2 in all.
        assert_allclose(plays["ftl"].regret, (m - 1 + 0.5) / m, 1e-9)
        mean_loss = lambda w: np.logaddexp(0, -np.sign(X[:, 0]) * (X @ w)).mean()
        best = minimize(lambda w: mean_loss(w) + penalty * w @ w / 2, np.zeros(20), tol=1e-8).x
        assert_allclose(training, mean_loss(best), 1e-4)
    """,
    "10_your_own_optimizer": """
        assert_allclose([study.order["my_optimizer"], *slopes], [1, 1, 2], atol=0.25)
        w, v = np.array(start), 0
        for _ in range(50):
            v = 0.5 * v - 0.02 * np.array([w[0] - 2 + w[1] / 2, w[0] / 2 + w[1] ** 3])
            w = w * np.exp(v)
        assert_allclose(run.final[0], w, 1e-12)
    """,
    "11_acceleration": """
        from scipy.special import j1

        phase = 40 * np.sqrt([1 / 20, 1])
        assert_allclose(rolling.final, 2 * j1(phase) / phase * start, 1e-6)
        assert_allclose(study.order["nesterov"], 1, atol=0.05)
        assert np.all(np.diff(energy) < 0) and energy[0] <= 2 * w0 @ w0
        assert np.all(amd.value[1:] <= 9 * (target @ np.log(target / uniform)) / amd.t[1:] ** 2)
        assert amd.value[-1] < 1e-4 * md.value[-1]
    """,
    "12_games": """
        def divergence(w):
            return np.log(equilibrium / w) @ equilibrium

        assert_allclose([A @ equilibrium[2:], equilibrium[:2] @ A], 0.2)
        assert_allclose(divergence(flow.w), divergence(flow.w[0]), 1e-6)
        assert np.all(np.diff(divergence(md.w)) > 0)
        assert_allclose(modified.evaluate(away, {"p": equilibrium[:2]})[-1], divergence(md.final), 0.05)
        assert_allclose([run.final for run in cures], [equilibrium] * 2, atol=0.01)
        assert_allclose(critical, 1, 1e-6)
        assert_allclose(np.hypot(*runs[-1].final), np.hypot(1, 0.3) * abs(1 - 1.03 * (1 + 1j)) ** 12)
    """,
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_pictures(notebook):
    """Without the explorer's, which a saved notebook leaves out."""
    shown = [output.get("data", {}) for output in outputs(notebook)]
    return sum("image/png" in data and data["text/plain"].startswith("<Figure") for data in shown)


def test_every_notebook_is_checked():
    assert list(CHECKS) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_and_is_right(name, tmp_path):
    notebook = read(name)
    saved_pictures = count_pictures(notebook)
    first, last = map(nbformat.v4.new_code_cell, [dedent(FIRST), dedent(LAST) + dedent(CHECKS[name])])
    notebook.cells = [first, *notebook.cells, last]
    # With no folder to find kernels in, "python3" is this interpreter.
    kernel = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    settings = {"MPLBACKEND": "module://matplotlib_inline.backend_inline", "IPYTHONDIR": str(tmp_path)}
    client = NotebookClient(notebook, kernel, timeout=600)
    client.execute(cwd=tmp_path, env=os.environ | settings, cleanup_kc=True)
    assert count_pictures(notebook) == saved_pictures
    assert last.execution_count == sum(cell.cell_type == "code" for cell in notebook.cells)


@pytest.mark.parametrize(
    ("name", "pattern", "own"),
    [
        ("02_your_own_potential", r"psi = .*", "psi = fo.Potential('x*log(x) + y*log(y)')"),
        ("10_your_own_optimizer", r"(?s)scheme = .*?\n\)", "scheme = fo.Scheme('theta = theta - step*tanh(grad(w))')"),
    ],
)
def test_it_runs_with_the_readers_own_formula(name, pattern, own):
    code = "\n".join(cell.source for cell in read(name).cells if cell.cell_type == "code")
    code, count = re.subn(pattern, own, code, count=1)
    exec(code, {})
    assert count == 1 and len(pyplot.get_fignums()) >= 2
    pyplot.close("all")


@pytest.mark.parametrize("name", NAMES)
def test_the_saved_copy_is_complete_and_clean(name):
    notebook, path = read(name), FOLDER / f"{name}.ipynb"
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert count_pictures(notebook) >= 2
    assert not [out for out in outputs(notebook) if out.output_type == "error" or out.get("name") == "stderr"]
    assert notebook.metadata.kernelspec.name == "python3"
    assert not any("execution" in cell.metadata for cell in notebook.cells)
    assert "vnd.jupyter.widget" not in path.read_text(encoding="utf-8")
    assert path.stat().st_size < MOST_BYTES


@pytest.mark.parametrize("name", NAMES)
def test_it_uses_the_public_interface_and_its_links_lead_somewhere(name):
    for cell in read(name).cells:
        if cell.cell_type == "code":
            assert not re.search(r"from flowopt|import flowopt\.|\._[a-z]", cell.source)
        else:
            for link in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb))", cell.source):
                assert (FOLDER / link).is_file()
