"""Formulas at and beside removable singularities, in their tails and where their branches meet.

The truth is the formula's own text run in mpmath, with differences for its derivatives.
"""

import random

import mpmath
import numpy as np
import pytest
from compiled import run_compiled

import flowopt as fo
from flowopt.symbolic import calculus

MP = mpmath.mp.clone()
NAMES = "exp log sqrt sin cos tan sinh cosh tanh coth atan asinh erf erfc gamma loggamma pi"
NEAR = [0.0, 1e-30, 1e-8, 1e-4, 0.05, 0.3, 0.7, 1.2, 1.9, 2.6, 3.3, 5.0]
LINE = sorted({sign * x for x in (*NEAR, 20.0, 40.0, 800.0, 1e8) for sign in (1, -1)})
PLANE = [[0, 0], [1e-9, -2e-9], [1e-3, 2e-3], [0.3, 0.4], [0, 2], [5, -1], [600, 800]]
DIAGONAL = [[1, 1], [1, 1 + 1e-9], [2, 2.001], [0.3, 0.5], [5, 1], [1e-3, 7]]


def in_mpmath(text, **params):
    """The function of x, or of x and y."""
    names = {name: getattr(MP, name) for name in NAMES.split()} | {k: MP.mpf(v) for k, v in params.items()}
    code = compile(text.replace("^", "**"), "formula", "eval")
    return lambda *point: eval(code, names | dict(zip("xy", point, strict=False)))


def derivatives(f, x, digits=400):
    """Orders 0 to 3, from four points that straddle x."""
    with MP.workdps(digits):
        h = MP.mpf(10) ** -40
        a, b, c, d = (f(MP.mpf(x) + k * h / 2) for k in (-3, -1, 1, 3))
        return [
            float(v) for v in ((b + c) / 2, (c - b) / h, (a - b - c + d) / 2 / h**2, (d - 3 * c + 3 * b - a) / h**3)
        ]


def compiled_derivatives(model, points):
    """Orders 0 to 3 of a formula in one variable, from one kernel."""
    kernels = model.kernels
    orders = [kernels.regular.formula.expression]
    for _ in range(3):
        orders.append(calculus.partial(orders[-1], *model.variables))
    return run_compiled([*map(kernels.stable, orders)], model._values, (model.variables, np.array(points)[:, None]))


def check_on_a_line(text, points, digits=400, floor=1e-70, **params):
    truth = [derivatives(in_mpmath(text, **params), x, digits) for x in points]
    got = compiled_derivatives(fo.Objective(text, params=params), points)
    np.testing.assert_allclose(got, truth, rtol=3e-12, atol=floor, err_msg=text)


def check_in_a_plane(model, f, points):
    """The value, the gradient and the Hessian, each to a share of its largest entry."""
    for point in points:
        with MP.workdps(300):
            beside = [MP.mpf(x) + MP.mpf(10) ** -40 * (k + 1) for k, x in enumerate(point)]
            value, x, y, xx, xy, yy = (
                float(MP.diff(f, beside, orders, h=MP.mpf(10) ** -60))
                for orders in ((0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2))
            )
        for member, truth in ((model, value), (model.gradient, [x, y]), (model.hessian, [[xx, xy], [xy, yy]])):
            assert np.abs(member(point) - np.array(truth)).max() <= 3e-12 * np.abs(truth).max() + 1e-35, point


@pytest.mark.parametrize(
    ("text", "low", "high"),
    [
        pytest.param("log(1 + exp(x))", -np.inf, np.inf, id="Bernoulli"),
        pytest.param("log((exp(x) - 1)/x)", -np.inf, np.inf, id="continuous Bernoulli"),
        pytest.param("log(sinh(x)/x)", -np.inf, np.inf, id="Langevin"),
        pytest.param("log(15*(x*cosh(x) - sinh(x))/x^3)", -np.inf, np.inf, id="von Mises-Fisher in five dimensions"),
        pytest.param("log((exp(b*x) - exp(a*x))/x)", -np.inf, np.inf, id="truncated exponential"),
        pytest.param("log(exp(exp(x)) - 1)", -100, 100, id="zero-truncated Poisson"),
        pytest.param("-log(1 - exp(x))", -np.inf, 0, id="geometric"),
        pytest.param("log(-log(1 - exp(x)))", -100, 0, id="logarithmic series"),
        pytest.param("log(gamma(x))", 0, np.inf, id="gamma"),
        pytest.param("log(cosh(x))", -np.inf, np.inf, id="two spins"),
        pytest.param("log(1 + 2*cosh(x))", -np.inf, np.inf, id="three spins"),
        pytest.param("log(sinh(3*x)/sinh(x))", -np.inf, np.inf, id="Brillouin"),
        pytest.param("-log(cos(x))", -1.5, 1.5, id="hyperbolic secant"),
        pytest.param("log(pi*x/sin(pi*x))", -1, 1, id="logistic"),
        pytest.param("-log(erfc(-x/sqrt(2))/2)", -np.inf, np.inf, id="probit"),
    ],
)
def test_log_partition_functions_and_three_derivatives(text, low, high):
    check_on_a_line(text, [x for x in LINE if low < x < high], a=1.5, b=4)


def test_the_truncated_normal():
    text = "x^2/2 + log(erf((2 - x)/sqrt(2)) - erf((-1 - x)/sqrt(2)))"
    check_on_a_line(text, [-40, -9, -3.5, -1, 0, 2, 4.5, 9, 40], digits=700)


@pytest.mark.parametrize(
    ("text", "center"),
    [
        ("coth(x) - 1/x", 0),
        ("(1 + x/8)^(1/x)", 0),
        ("(exp(x) - 2)/(x - log(2))", np.log(2)),
        ("(exp(a*x) - cos(b*x))/x", 0),
        ("sin(a*(x - b))/sinh(x - b)", 0.5),
        ("log(log(1 + exp(9*x)))", 0),
        ("x*gamma(x/8)", 0),
        ("((x/8)^a - 1)/(x - 8)", 8),
        # A series at 0 would see neither the hill nor the kink.
        ("sin(x)/x*(1 + exp(-10000*(x - 1.2)^2))", 0),
        ("coth(x) - 1/x + sqrt((x - 1/8)^2)", 0),
    ],
)
def test_other_singularities(text, center):
    check_on_a_line(text, [center + x for x in LINE if abs(x) <= 5], floor=1e-14, a=1.5, b=0.5)


@pytest.mark.parametrize("n", [13, 20, 30, 120, 1000])
@pytest.mark.parametrize(("text", "center"), [("(x^n - 1)/(x - 1)", 1), ("((1 + x)^n - 1)/x", 0)])
def test_long_geometric_sums(text, center, n):
    """Multiplied out, the second would cancel below 0."""
    near = [center + step / n for step in (0, 1e-9, 0.05, 0.3, -0.3, 1, -3, 20)]
    check_on_a_line(text.replace("n", str(n)), [*near, center - 0.3, center - 1.5], floor=1e-14)


@pytest.mark.parametrize("text", ["sin(x)/(x + x^60)", "sin(x)/(x + x^1000) + x^2", "(exp(x) - 1 + x^120)/x"])
def test_a_power_beyond_the_last_term_of_a_series(text):
    check_on_a_line(text, [0, 1e-5, 0.3, 0.6, 0.9, -0.9, 1.01], floor=1e-14)


@pytest.mark.parametrize("text", ["log(1/(1 + exp(x - b)) - 1/(1 + exp(x - a)))", "asinh(exp(x))", "exp(x)*exp(-x^2)"])
def test_other_tails(text):
    check_on_a_line(text, [-800, -40, -5, 0.3, 5, 40, 800], digits=600, a=-1, b=2)


@pytest.mark.parametrize("text", ["log(1 + sum(exp(w)))", "log(1 + exp(x) + exp(y))"])
def test_one_category_has_nearly_all_the_weight(text):
    check_in_a_plane(fo.Objective(text), in_mpmath("log(1 + exp(x) + exp(y))"), [[40, 0], [-3, 60], [0.2, 0.7]])
    # The inverse Hessian is diag(1/p) + 1/p0.
    field = fo.Problem("log(1 + sum(exp(w)))", "sum(w)").field([35, 0])
    np.testing.assert_allclose(field, -(2 + np.exp(35)) * (np.exp([-35, 0]) + 2), rtol=1e-13)


def test_a_singularity_elsewhere_costs_no_digits_near_0():
    check_on_a_line("x*log(x)/(x - 1)", [1e-20, 1e-9, 0.5, 1, 1 + 1e-9])


def test_a_singularity_recurs_with_the_period():
    points = np.pi * np.array([0, 1, -2, 7]) + np.array([[0], [1e-7], [0.2]])
    got = compiled_derivatives(fo.Objective("sin(3*x)/sin(x)"), points.ravel())
    twice = 2 * points.ravel()
    truth = np.column_stack([1 + 2 * np.cos(twice), -4 * np.sin(twice), -8 * np.cos(twice), 16 * np.sin(twice)])
    # The distance to a multiple of pi rounds as the point does, and the fourth derivative is at most 32.
    np.testing.assert_allclose(got, truth, rtol=1e-12, atol=64 * np.spacing(points.max()))


def random_quotient(rng, u):
    """A quotient of two functions of u that vanish at u = 0, the upper one at least as fast."""
    first = ["sin({0})", "(exp({0}) - 1)", "atan({0})", "sinh({0})", "tanh({0})", "erf({0})", "log(1 + {0}/9)"]
    second = ["(1 - cos({0}))", "(exp({0}) - 1 - {0})", "({0} - sin({0}))", "(sqrt(1 + {0}^2) - 1)", "log(cosh({0}))"]
    below = rng.choice(["{0}", "{0}", "sinh({0}/2)", "(exp(-{0}) - 1)"])
    above, below = rng.choice([(rng.choice(first), below), (rng.choice(second), rng.choice([below, "{0}^2"]))])
    quotient = f"{above}/{below}".format(f"({u})")
    return rng.choice(["{}", "{}", "log(3 + {})", "exp({})", "({})^2", "3*{}/2"]).format(quotient)


@pytest.mark.parametrize("seed", range(12))
def test_random_singularities(seed):
    rng = random.Random(seed)
    center, scale = rng.choice([0, 3, -0.25, 1024]), rng.choice([1, 2, 1 / 64, 4096])
    u = rng.choice([f"{scale}*(x - {center})", f"{scale}*x - {scale * center}", "a*(x - c)", "a*sinh(x - c)"])
    steps = np.array([x for x in LINE if abs(x) < 3]) / (max(scale, 1) if "sinh" in u else scale)
    text, points = random_quotient(rng, u), center + steps / (2 if "sinh" in u else 1)
    truth = np.array([derivatives(in_mpmath(text, a=scale, c=center), x) for x in points])
    got = compiled_derivatives(fo.Objective(text, params={"a": scale, "c": center}), points)
    # A derivative may pass through 0, where it is right to a share of its size nearby.
    assert (abs(got - truth) <= 3e-12 * abs(truth) + 1e-13 * abs(truth).max(axis=0)).all(), text


@pytest.mark.parametrize("form", ["named", "vector", "potential", "data"])
def test_random_singularities_in_each_form(form):
    template = random_quotient(random.Random(form), "U")
    rows = [[1, 0.5], [0, 1]]
    total = " + ".join(template.replace("U", f"{a}*x + {b}*y") for a, b in rows) + " + 9*(x^2 + y^2)"
    vector = f"sum({template.replace('U', 'A @ w')}) + 9*sum(w^2)"
    model = {
        "named": lambda: fo.Objective(total),
        "vector": lambda: fo.Objective(vector, params={"A": rows}),
        "potential": lambda: fo.Potential(total, domain=(-1, 1)),
        "data": lambda: fo.Objective(f"2*{template.replace('U', 'dot(a, w)')} + 9*sum(w^2)", data={"a": rows}),
    }[form]()
    check_in_a_plane(model, in_mpmath(total), [*PLANE[:4], [-0.25, 0.5], [0.7, 0]])


def test_an_even_function_of_a_norm_is_smooth_at_the_origin():
    psi = fo.Potential("log(sinh(norm(w))/norm(w))")
    check_in_a_plane(psi, in_mpmath("log(sinh(sqrt(x^2 + y^2))/sqrt(x^2 + y^2))"), PLANE)


@pytest.mark.parametrize("text", ["(x - y)/(log(x) - log(y))", "(x - y)/log(x/y)", "log((exp(x) - exp(y))/(x - y))"])
def test_a_singularity_along_a_line(text):
    check_in_a_plane(fo.Objective(text), in_mpmath(text), DIAGONAL)


def test_a_divided_difference_without_an_addition_theorem():
    slope = fo.Objective("(atan(x) - atan(y))/(x - y)")
    assert slope([2, 2]) == pytest.approx(1 / 5, rel=1e-14)
    assert slope([2 - 1e-7, 2 + 1e-7]) == pytest.approx(1 / 5, rel=1e-13)


@pytest.mark.parametrize(
    ("text", "theta", "point"),
    [
        # Far out the gradients are 1 - 1/k and -1/w, and near 0 the second is 1/2 + w/12.
        ("log(sinh(k)/k)", 0.999, 1 / (1 - 0.999)),
        ("log(sinh(k)/k)", 0.9997, 1 / (1 - 0.9997)),
        ("log((exp(w) - 1)/w)", 1e-4, -1e4),
        ("log((exp(w) - 1)/w)", 0.500001, 12 * (0.500001 - 0.5)),
    ],
)
def test_inverse_gradients(text, theta, point):
    psi = fo.Potential(text, domain=(0, None) if "k" in text else None)
    assert psi.inverse_gradient(theta) == pytest.approx(point, rel=1e-9)


@pytest.mark.parametrize("text", ["log(sinh(k)/k)", "log((exp(w) - 1)/w)"])
def test_divergences(text):
    psi, f = fo.Potential(text), in_mpmath(text.replace("k", "x").replace("w", "x"))
    for a, b in [(1e-7, -1e-7), (0.5, 1e-9), (1001, 1000), (-900, -2000), (900, -800)]:
        with MP.workdps(100):
            truth = f(MP.mpf(a)) - f(MP.mpf(b)) - MP.diff(f, MP.mpf(b)) * (MP.mpf(a) - b)
        assert psi.divergence(a, b) == pytest.approx(float(truth), rel=1e-11, abs=0)


def test_the_hessian_beside_a_singularity():
    assert fo.Potential("log((exp(w) - 1)/w)").hessian(1e-8) == pytest.approx(1 / 12, rel=1e-14)


@pytest.mark.parametrize("text", ["-log((1 + erf(w/sqrt(2)))/2)", "-log(1/2 - erf(-w/sqrt(2))/2)"])
def test_a_tail_that_underflows(text):
    loss = fo.Objective(text)
    assert loss(-40) == pytest.approx(float(-MP.log(MP.ncdf(-40))), rel=1e-14)
    assert loss.gradient(-40) == pytest.approx(float(-MP.npdf(-40) / MP.ncdf(-40)), rel=1e-14)


@pytest.mark.parametrize(
    ("text", "point", "limits"),
    [
        ("w/(exp(w) - 1)", 0, (1, -1 / 2, 1 / 6)),
        ("where(x == 0, 1, (exp(x) - 1)/x)", 0, (1, 1 / 2, 1 / 3)),
        ("where(x != 1, log(x)/(x - 1), 1)", 1, (1, -1 / 2, 2 / 3)),
        ("max(x, 0)^2 + min(x, 0)^2", 0, (0, 0, 2)),
        ("(x + abs(x))^2 + (x - abs(x))^2", 0, (0, 0, 8)),
        ("where(x > 1, x^2, 0) + where(x < 1, x^2, 0) + where(x == 1, 1, 0)", 1, (1, 2, 2)),
        ("where(abs(x) <= 1, x^2/2, abs(x) - 1/2)", 1, (1 / 2, 1, 1)),
        ("where(x == 0, 0, exp(-1/x^2))", 0, (0, 0, 0)),
    ],
)
def test_limits_at_a_point(text, point, limits):
    f = fo.Objective(text)
    np.testing.assert_allclose([f(point), f.gradient(point), f.hessian(point)], limits, rtol=1e-14)


@pytest.mark.parametrize(("text", "minimizer"), [("-sin(x)/x", 0), ("(x - 2)/tanh(x - 2)", 2)])
def test_a_flow_tends_to_a_singularity(text, minimizer):
    run = fo.flow(fo.Problem("x^2/2", text), 1, t=np.inf)
    assert run.status == "done"
    assert run.final == pytest.approx(minimizer, abs=1e-7)


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        ("log(pi*x/sin(pi*x))", (-1, 1)),
        ("-log(2*(1 - cos(x))/x^2)", (-2 * np.pi, 2 * np.pi)),
        ("-x*log(x)/(x - 1)", (0, np.inf)),
        ("1/sin(x)^2", (0, np.pi)),
    ],
)
def test_only_a_true_singularity_ends_a_domain(text, ends):
    psi = fo.Potential(text)
    np.testing.assert_allclose(psi.domain.numeric_bounds(*psi.variables), ends)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_run_on_data_starts_on_a_singularity(batch_size):
    loss = fo.Objective("log((exp(dot(x, w)) - 1)/dot(x, w)) - y*dot(x, w)", data={"x": [[1, 2]], "y": [0.75]})
    run = fo.mirror_descent(fo.Problem("sum(w^2)/2", loss), [0, 0], 1, steps=1, batch_size=batch_size)
    np.testing.assert_allclose(run.final, (0.75 - 1 / 2) * np.array([1, 2]))


def test_a_modified_flow_starts_on_a_singularity():
    problem = fo.Problem("log((exp(x) - 1)/x)", "(x - 1)^2/24")
    ends = [fo.natural_gradient(problem, 0, step, t=1).final for step in (0.1, 0.05)]
    flows = [fo.modified_flow(problem, "natural_gradient", 0, 1, step=step).final for step in (0.1, 0.05)]
    coarse, fine = abs(np.subtract(ends, flows)).ravel()
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    "text",
    [
        "log(1 + exp(-x*y)) + (x - y)^2 + x^4/4",
        "x*log(x) + (1 - x)*log(1 - x)",
        "sum(w^q - w)/(q - 1)",
        "logsumexp(w)",
        "log(cosh(x)) + x^2/y + sigmoid(x)*tanh(y)",
        "exp(-2*x) - 2*exp(-x) + 1/x",
    ],
)
def test_ordinary_formulas_stay_as_they_are(text):
    kernels = fo.Objective(text, params={"q": 2}).kernels
    assert kernels.regular is kernels
