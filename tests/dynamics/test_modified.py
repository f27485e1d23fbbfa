import pickle

import numpy as np
import pytest
import sympy as sp
from scipy import sparse

import flowopt as fo
from flowopt.kernels.cache import compilations
from flowopt.symbolic.evaluate import evaluate

VALLEY = "(1 - x)^2 + (y - x^2)^2"
BOWL = "(x - 1/2)^2 + x*y + 2*y^2 + (z - 1)^4/4"
ENTROPY = "x*log(x) + y*log(y)"
ETA = sp.Symbol("eta", real=True)
BOTH = ["mirror_descent", "natural_gradient"]

CASES = {
    "separable": lambda: (fo.Problem(ENTROPY, VALLEY), [0.4, 0.9]),
    "coupled": lambda: (fo.Problem(ENTROPY + " + (x + y)^2/2", VALLEY), [0.4, 0.9]),
    "radial": lambda: (fo.Problem("sqrt(1 + x^2 + y^2) + x^2/2", VALLEY), [0.4, 0.7]),
    "metric": lambda: (fo.Problem(fo.Metric([["1 + y^2", "x/4"], ["x/4", "2 + x^2"]]), VALLEY), [0.4, 0.9]),
    "simplex": lambda: (fo.Problem(fo.potentials.entropy(), BOWL, fo.Simplex()), [0.2, 0.6, 0.2]),
    "affine": lambda: (
        fo.Problem(fo.potentials.hyperbolic(0.7), BOWL, fo.Affine([[1, 2, -1], [2, 4, -2]], [1, 2])),
        [0.2, 0.6, 0.4],
    ),
}


def distances(problem, scheme, w0, step, terms):
    """At t = 1, the iterate less the modified flows with some numbers of terms."""
    iterate = fo.run(problem, scheme, w0, step, t=1).final
    return [iterate - fo.modified_flow(problem, scheme, w0, 1, step=step, terms=n).final for n in terms]


def require_orders(problem, scheme, w0, terms, step=1 / 100):
    """Each distance has the right slope, and is mostly what the next term accounts for."""
    coarse = distances(problem, scheme, w0, step, terms)
    fine = distances(problem, scheme, w0, step / 2, [*terms, terms[-1] + 1])
    for n, first, second, third in zip(terms, coarse, fine, fine[1:], strict=False):
        assert np.log2(np.linalg.norm(first) / np.linalg.norm(second)) == pytest.approx(n + 1, abs=0.1)
        assert np.linalg.norm(third) < 0.1 * np.linalg.norm(second)


@pytest.mark.parametrize("scheme", BOTH)
@pytest.mark.parametrize("case", CASES)
def test_n_terms_give_order_n_plus_one(case, scheme):
    problem, w0 = CASES[case]()
    require_orders(problem, scheme, w0, [1, 2, 3])


@pytest.mark.parametrize("scheme", ["mirror_prox", "proximal_point", "dual_averaging", "heun_dual", "midpoint_primal"])
@pytest.mark.parametrize("case", ["coupled", "simplex"])
def test_other_schemes(case, scheme):
    problem, w0 = CASES[case]()
    require_orders(problem, scheme, w0, [1, 2, 3], step=1 / 128)


@pytest.mark.parametrize(
    ("geometry", "objective"),
    [
        (fo.potentials.p_norm(1.5), "sum((w - 1)^2)/2 + sum(w)^3/10"),
        (fo.potentials.burg(), fo.Objective("log(1 + exp(-y*dot(x, w)))", data={"x": [[3, -1], [1, 2]], "y": [1, -1]})),
        (
            fo.potentials.mahalanobis([[2, 0.3], [0.3, 1]]),
            fo.Objective("sum(cosh(A @ w))", params={"A": sparse.csr_array([[1.0, 0], [1, 1], [0, 1]])}),
        ),
        ("x^2/2 + cosh(y)", "max(x + y, 0)^3/3 + abs(x - 2*y)^3/9"),
    ],
)
def test_vector_forms_data_and_pieces(geometry, objective):
    require_orders(fo.Problem(geometry, objective), "natural_gradient", [0.4, 0.9], [1, 2], step=1 / 200)


@pytest.mark.parametrize("scheme", BOTH)
@pytest.mark.parametrize("normals", [[], [[1, 2, 3]]])
def test_one_term_is_the_known_formula(scheme, normals):
    x, y, z = w = sp.symbols("x y z", real=True)
    psi, loss = x * sp.log(x) - sp.log(y) + sp.cosh(z) + (x + z) ** 2, x * y**2 + sp.sin(z)
    point = dict(zip(w, (sp.Rational(1, 3), sp.Rational(5, 6), sp.S.One), strict=True))
    hessian = sp.hessian(psi, w)
    inverse = hessian.subs(point).evalf().inv()
    if normals:
        a = sp.Matrix(normals)
        inverse -= inverse * a.T * (a * inverse * a.T).inv() * a * inverse
    v = -inverse * sp.Matrix([loss]).jacobian(w).T.subs(point)
    force = sp.hessian(loss, w) * v
    if scheme == "natural_gradient":
        force += (hessian * v).jacobian(w) * v
    expected = (v + inverse * force / 20).subs(point)

    field = fo.modified_field(fo.Problem(psi, loss, fo.Affine(normals, [5]) if normals else None), scheme)
    found = field.subs({**point, ETA: sp.Rational(1, 10)})
    np.testing.assert_allclose(np.array(found, float), np.array(expected, float), rtol=1e-12)


@pytest.mark.parametrize(
    ("scheme", "factor"),
    [
        ("mirror_descent", lambda z: 1 + z),
        ("mirror_prox", lambda z: 1 + z + z**2),
        ("proximal_point", lambda z: 1 / (1 - z)),
        ("heun_primal", lambda z: 1 + z + z**2 / 2),
        ("rk4_dual", lambda z: sum(z**k / sp.factorial(k) for k in range(5))),
    ],
)
def test_a_linear_field_gives_the_logarithm_of_the_growth_factor(scheme, factor):
    a, w = sp.symbols("a w", real=True)
    field = fo.modified_field(fo.Problem("w^2/2", "a*w^2/2", params={"a": 2}), scheme, terms=5)
    assert sp.expand(field[0] - w * sp.log(factor(-a * ETA)).series(ETA, 0, 7).removeO() / ETA) == 0


@pytest.mark.parametrize("scheme", BOTH)
@pytest.mark.parametrize("case", CASES)
def test_the_formula_is_the_field_of_the_flow(case, scheme):
    problem, w0 = CASES[case]()
    terms, point = 2 if case == "affine" else 3, dict(zip(problem.variables, w0, strict=True))
    names = {sp.Symbol(name, real=True): value for name, value in problem.params.items()}
    field = fo.modified_field(problem, scheme, terms)
    found = [evaluate(entry, {**point, **names, ETA: 0.1}) for entry in field]
    times = 4e-4 * np.arange(7)
    path = fo.modified_flow(problem, scheme, w0, times, step=0.1, terms=terms, rtol=1e-14, method="compiled")
    np.testing.assert_allclose(found, np.polyfit(times, path.w - w0, 6)[-2], rtol=1e-7)


def test_small_problems_read_well():
    logistic = fo.Problem("w*log(w)", "(w - 1)^2/2")
    assert str(fo.modified_field(logistic, "mirror_descent", symbol="h")[0]) == "-h*w**2*(w - 1)/2 - w*(w - 1)"
    vector = fo.Problem(fo.potentials.burg(), "sum(w)")
    w1, w2 = sp.symbols("w1 w2", real=True)
    assert list(fo.modified_field(vector, "natural_gradient", dimension=2)) == [
        -(w1**2) - ETA * w1**3,
        -(w2**2) - ETA * w2**3,
    ]


def test_a_hessian_as_a_metric_gives_the_potentials_field():
    metric = fo.Metric([["1/x + 1", 1], [1, "1/y + 1"]], domain=(0, None))
    problems = fo.Problem(metric, VALLEY), CASES["coupled"]()[0]
    point = dict(zip([*metric.variables, ETA], map(sp.Rational, ("2/3", "1/5", "1/7")), strict=True))
    first, second = (fo.modified_field(problem, "mirror_descent", 3).xreplace(point) for problem in problems)
    assert first == second


def test_a_name_with_a_value_on_each_side():
    both = fo.Problem(fo.Potential("a*w^2/2", params={"a": 2}), fo.Objective("a*w^2/2", params={"a": 6}))
    flow = fo.modified_flow(both, "mirror_descent", 1.0, 1, step=0.1)
    assert flow.final[0] == pytest.approx(np.exp(-3 - 0.1 * 9 / 2), rel=1e-10)


@pytest.mark.parametrize("potential", [ENTROPY, ENTROPY + " + (x + y)^2/2"])
@pytest.mark.parametrize("scheme", BOTH)
def test_a_tiny_weight_keeps_its_relative_accuracy(potential, scheme):
    problem, w0 = fo.Problem(potential, "(x - 1)^2/2 + (y - 1)^2/2"), [1e-290, 0.5]
    iterate = fo.run(problem, scheme, w0, 0.01, t=1).final
    flow = fo.modified_flow(problem, scheme, w0, 1, step=0.01, terms=3)
    np.testing.assert_allclose(flow.final, iterate, rtol=2e-8)


def test_large_exponents_do_not_overflow():
    problem = fo.Problem("x^2 + y^2", "log(exp(x) + exp(y))")
    far, near = fo.modified_flow(problem, "mirror_descent", [[800, 802], [0, 2]], 1, step=0.5, terms=3).final
    np.testing.assert_allclose(far - 800, near, atol=1e-9)


def test_a_weight_that_underflows_comes_back():
    # y climbs steadily, and the gradient along x changes sign when it passes 60.
    problem = fo.Problem("x*log(x) + y^2/2", "x*(60 - y) - y")
    flow = fo.modified_flow(problem, "natural_gradient", [1e-200, 0], [60, 100], step=1e-4, terms=2)
    assert flow.w[0, 0] == 0
    factors = np.log1p(-1e-4 * (60 - 1e-4 * np.arange(1_000_000)))
    assert flow.dual[1, 0] == pytest.approx(1 + np.log(1e-200) + factors.sum(), abs=1e-4)


def test_batches_of_starts_and_steps():
    problem, _ = CASES["coupled"]()
    starts, steps = np.random.default_rng(0).uniform(0.3, 1, (5, 1, 2)), [0.02, 0.05, 0.02]
    batch = pickle.loads(pickle.dumps(fo.modified_flow(problem, "mirror_descent", starts, 1, step=steps, terms=2)))
    assert (batch.name, batch.batch, batch.ok.all()) == ("mirror_descent_modified", (5, 3), True)
    for i, j in [(0, 0), (3, 1), (4, 2)]:
        one = fo.modified_flow(problem, "mirror_descent", starts[i, 0], 1, step=steps[j], terms=2)
        np.testing.assert_allclose(batch.final[i, j], one.final, rtol=1e-10)
        np.testing.assert_allclose(batch[i, j]([0.3]), pickle.loads(pickle.dumps(one))([0.3]), rtol=1e-10)
        np.testing.assert_allclose(batch[i, j].average, one.average, rtol=1e-9)


def test_a_breakdown_spares_the_other_steps():
    with pytest.warns(fo.RunWarning, match="1 of 2"):
        batch = fo.modified_flow(fo.Problem("w^2/2", "w^4/4"), "proximal_point", 1.0, 1, step=[0.01, 3])
    assert batch.ok.tolist() == [True, False]
    assert np.isnan(batch.final).ravel().tolist() == [False, True]


def test_another_step_or_parameter_compiles_nothing():
    problem = fo.Problem(fo.potentials.hyperbolic(0.5), fo.Objective("a*x^2 + x*y + y^2", params={"a": 1}))
    fo.modified_flow(problem, "natural_gradient", [1, 2], 1, step=0.1, terms=2)
    before = compilations()
    fo.modified_flow(problem.with_params(a=2, beta=0.1), "natural_gradient", [1, 2], 1, step=0.03, terms=2)
    assert compilations() == before


def test_refusals_give_the_reason():
    problem, free = fo.Problem(ENTROPY, "a*x*y", params={"a": 1}), fo.Problem("sum(w^2)", "sum(w^4)")
    functions = fo.Objective.from_functions(np.sum, np.ones_like)
    for reason, given, scheme, options in [
        ("no modified equation", problem, fo.SteepestDescent(1), {}),
        ("inequalities", fo.Problem(ENTROPY, VALLEY, fo.Box(0.1, 2)), "mirror_descent", {}),
        ("has none", CASES["metric"]()[0], "heun_dual", {}),
        ("from functions", fo.Problem(ENTROPY, functions), "mirror_descent", {}),
        ("at most 5", problem, "mirror_descent", {"terms": 6}),
        ("whole number", problem, "mirror_descent", {"terms": 1.5}),
        ("already uses", problem, "mirror_descent", {"symbol": "a"}),
        ("already uses", problem, "mirror_descent", {"symbol": sp.Symbol("x", positive=True)}),
        ("already uses", free, "mirror_descent", {"symbol": "w2", "dimension": 2}),
        ("must be a name", problem, "mirror_descent", {"symbol": 0.1}),
        ("dimension=", free, "mirror_descent", {}),
        ("has 2 coordinates", problem, "mirror_descent", {"dimension": 3}),
        ("at most 200 variables", free, "mirror_descent", {"dimension": 10**6}),
    ]:
        with pytest.raises(ValueError, match=reason):
            fo.modified_field(given, scheme, **options)
    for step in (-1, np.nan, "1/k", [], [0.1, 0.2, 0.3]):
        with pytest.raises(ValueError, match="step"):
            fo.modified_flow(problem, "mirror_descent", [[1, 1], [1, 2]], 1, step=step)


@pytest.mark.parametrize("scheme", ["mirror_descent", "natural_gradient"])
@pytest.mark.parametrize("variables", [None, {"w": 300}])
def test_too_many_coordinates_to_write_out(scheme, variables):
    goal = np.linspace(0.1, 2, 300)
    objective = fo.Objective("sum((w - c)^4)/4", variables=variables, params={"c": goal})
    problem, start, errors = fo.Problem(fo.potentials.entropy(), objective), np.ones(300), []
    for step in (0.02, 0.01):
        modified = fo.modified_flow(problem, scheme, start, 0.4, step=step, terms=2)
        errors.append(np.abs(modified.final - fo.run(problem, scheme, start, step=step, t=0.4).final).max())
    assert np.log2(errors[0] / errors[1]) == pytest.approx(3, abs=0.05)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(modified))(0.2), modified(0.2))
