"""The flows and modified equations that are derived from rules, against the literature and the iterates."""

import pickle

import numpy as np
import pytest
import sympy as sp

import flowopt as fo
from flowopt import schemes

PROBLEMS = {
    "entropic": (fo.Problem("x*log(x) + y*log(y)", "(x - 2)^2/2 + x*y/2 + y^4/4"), [0.6, 1.1]),
    "simplex": (
        fo.Problem("sum(w*log(w) + w^2)", "sum(c*w^2)", fo.Simplex(), params={"c": [1, 2, -1]}),
        [0.5, 0.3, 0.2],
    ),
}
RULES = {
    "heavy_ball": schemes.heavy_ball(0.5),
    "nesterov": schemes.nesterov(0.5),
    "optimistic": schemes.optimistic(),
    "adam": schemes.adam(0.3, 0.4, 1.0),
    "extragradient": fo.Scheme("u = primal(theta - step*grad(w)/3); theta = theta - step*grad(u)"),
    "primal_momentum": fo.Scheme("v = v/2 - step*solve(w, grad(w)); w = w + v", state={"v": 0}),
    "two_points": fo.Scheme(
        "new = theta + (theta - old)/3 - step*grad(w); old = theta; theta = new", state={"old": "theta"}
    ),
    "quasi_hyperbolic": fo.Scheme("g = grad(w); m = (m + g)/2; theta = theta - step*(0.7*m + 0.3*g)", state={"m": 0}),
    "symplectic": fo.Scheme("v = v - step*(v + grad(w)); theta = theta + step*v", state={"v": 0}),
    "normalized": fo.Scheme("g = grad(w); theta = theta - step*g/sqrt(1 + dot(g, g))"),
    "adagrad_norm": fo.Scheme("g = grad(w); s = s + step*dot(g, g); theta = theta - step*g/sqrt(s)", state={"s": 1}),
    "sharpness_aware": fo.Scheme("w = w - step*solve(w, grad(w + 2*step*grad(w)))"),
    "decaying": fo.Scheme("v = v/2 - step*grad(w)/(1 + t); theta = theta + v", state={"v": 0}),
    "adams_bashforth": fo.Scheme("g = grad(w); theta = theta - step*(3*g - p)/2; p = g", state={"p": 0}),
    # On the simplex, since the lengths of their names are odd.
    "textbook_momentum": fo.Scheme("new = w - step*grad(w)/9 + (w - old)/2; old = w; w = new", state={"old": "w"}),
    "textbook_nesterov": fo.Scheme("y = w + (w - old)/2; old = w; w = y - step*grad(y)/9", state={"old": "w"}),
    "warm_up": fo.Scheme("share = k/n; theta = theta - step*min(1, share)*grad(w)", params={"n": 7}),
    "smooth_warm_up": fo.Scheme("theta -= step*tanh(k/5)*grad(w)"),
    "late_sigmoid": fo.Scheme("theta -= step*sigmoid(2*(k - 20))*grad(w)"),
    "stairs_to_a_floor": fo.Scheme("theta -= step*max(0.3, 0.5^(k // 4))*grad(w)"),
    "pause": fo.Scheme("theta -= step*where((k - 11)^2 < 5, 0, 1)*grad(w)"),
    "delayed": fo.Scheme("g = grad(w); theta -= step*b; b = a; a = g", state={"a": 0, "b": 0}),
    "late_start": fo.Scheme("theta = theta - step*where(k <= 3, 0, 1)*grad(w)"),
    "rmsprop": fo.Scheme("g = grad(w); v = (v + g^2)/2; theta = theta - step*g/sqrt(v + 1)", state={"v": 1}),
}


def distances(problem, w0, scheme, terms, steps, t=0.5):
    ends = fo.run(problem, scheme, w0, steps, t=t, save="last").final
    return np.abs(ends - fo.modified_flow(problem, scheme, w0, t, step=steps, terms=terms, save="last").final).max(
        axis=1
    )


@pytest.mark.parametrize("name", RULES)
def test_n_terms_give_the_order_n_plus_one(name):
    problem, w0 = PROBLEMS["simplex" if len(name) % 2 else "entropic"]
    for terms in range(3):
        coarse, fine = distances(problem, w0, RULES[name], terms, np.array([1 / 512, 1 / 1024]))
        assert np.log2(coarse / fine) == pytest.approx(terms + 1, abs=0.15)


def test_a_flow_that_is_singular_at_the_start_has_no_further_terms():
    problem, w0 = PROBLEMS["entropic"]
    coarse, fine = distances(problem, w0, "accelerated", 0, np.array([1e-3, 5e-4]), t=2)
    assert coarse / fine == pytest.approx(2, abs=0.1)
    with pytest.raises(ValueError, match="singular at t = 0"):
        fo.modified_flow(problem, "accelerated", w0, 1, step=0.01)


def test_heavy_ball_prints_the_published_equation():
    assert str(schemes.heavy_ball().dynamics()) == "theta' = -grad(w)/(1 - beta)"
    assert str(schemes.heavy_ball().dynamics(terms=1)) == (
        "theta' = -grad(w)/(1 - beta) - step*(1 + beta)*hess(w, solve(w, grad(w)))/(2*(1 - beta)^3)"
    )


@pytest.mark.parametrize(
    ("scheme", "speed", "weight"),
    [
        ("heavy_ball", "1/(1 - b)", "(1 + b)/(2*(1 - b)^3)"),
        ("nesterov", "1/(1 - b)", "(1 - b + 2*b^2)/(2*(1 - b)^3)"),
        ("optimistic", "1", "-1/2"),
    ],
)
def test_the_euclidean_fields(scheme, speed, weight):
    x, y, beta, eta = sp.symbols("x y beta eta", real=True)
    field = fo.modified_field(fo.Problem("(x^2 + y^2)/2", "x^4 + x*y"), scheme)
    g = sp.Matrix([4 * x**3 + y, x])
    speed, weight = (sp.sympify(text, {"b": beta}) for text in (speed, weight))
    assert sp.simplify(field + speed * g + eta * weight * g.jacobian([x, y]) * g).is_zero_matrix


@pytest.mark.parametrize("coordinates", ["dual", "primal"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_typed_tableau_has_the_field_of_its_trees(name, coordinates):
    (problem, w0), tableau = PROBLEMS[name], fo.RungeKutta("heun", coordinates)
    typed = fo.Scheme(str(tableau))
    fields = [fo.modified_field(problem, scheme, 2) for scheme in (tableau, typed)]
    values = dict(zip(sorted(fields[0].free_symbols, key=str), [0.5, *w0], strict=True))
    np.testing.assert_allclose(*(np.array(field.xreplace(values), float) for field in fields), rtol=1e-12)
    assert typed.order == 2


def test_slow_states_have_rows():
    w, z, r, t = sp.symbols("w z r t", real=True)
    field = fo.modified_field(fo.Problem("w*log(w) - w", "w^2/2"), "accelerated", 0)
    assert sp.simplify(field - sp.Matrix([r * (sp.exp(z) - w) / t, -t * w / r])).is_zero_matrix


def test_a_name_that_the_problem_has_keeps_its_meaning_there():
    field = fo.modified_field(fo.Problem("w^2/2", "beta*w", params={"beta": 3}), schemes.heavy_ball(0.5), 0)
    assert field[0] == -2 * sp.Symbol("beta", real=True)


def test_compare_measures_each_scheme_against_its_own_limit():
    problem, w0 = PROBLEMS["entropic"]
    chosen = [
        "mirror_descent",
        schemes.heavy_ball(0.5),
        "optimistic",
        fo.Scheme(str(fo.RungeKutta("heun")), name="two"),
    ]
    study = fo.compare(problem, w0, 1, schemes=chosen)
    np.testing.assert_allclose([*study.order.values()], [1, 1, 1, 2], atol=0.05)
    for name, errors in study.error.items():
        assert study.predicted[name][-1] == pytest.approx(errors[-1], rel=0.05)


def test_a_modified_flow_survives_pickling():
    problem, w0 = PROBLEMS["entropic"]
    flows = fo.modified_flow(problem, RULES["symplectic"], w0, [0.5, 1], step=[0.1, 0.01])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(flows))([0.5, 1]), flows.w, rtol=1e-10)
    assert flows.state["v"].shape == flows.w.shape


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        (schemes.heavy_ball(1.0), "does not fade"),
        (fo.Scheme("w = w - solve(w, grad(w))"), "size 0"),
        (fo.Scheme("theta = theta - sqrt(step)*grad(w)"), "no power series"),
        (fo.Scheme("theta = theta - step^2*grad(w)"), "ever less"),
        (fo.Scheme("w -= rate*grad(w)", params={"rate": 0.1}), "written as step"),
        (fo.Scheme("u = w*exp(-step*grad(w)); w = u/sum(u)"), "can still move the point"),
        (fo.Scheme("G += grad(w)^2; w -= step*grad(w)/sqrt(G)", state={"G": 0}), "its state G"),
        (fo.Scheme("z -= step*grad(w); S += step^2; w += step^2/S*(z - w)", state={"z": "w", "S": 0}), "its state S"),
        (fo.Scheme("w -= step*0.5^(k//10)*grad(w)"), "floor or mod of k"),
        (fo.Scheme("v = (w - old)/2; old = w; theta += v - step*grad(w)", state={"old": "w"}), "own maps"),
        (fo.Scheme("w -= step*where(sin(k) > 0, 0, 1)*grad(w)"), "no power series"),
        (fo.Scheme("w -= step*where(k < norm(w), 0, 1)*grad(w)"), "no power series"),
        (fo.Scheme("w -= step*where(k % 5 == 0, 0, 1)*grad(w)"), "floor or mod of k"),
        (fo.Scheme("w -= step*where(k % 2 == 0, 3, 1)*grad(w)"), "floor or mod of k"),
        (fo.Scheme("w -= step*where(k % n == 7, 0, 1)*grad(w)", params={"n": 10**6}), "floor or mod of k"),
        (fo.Scheme("w -= step*max(k % 4, 1)*grad(w)"), "floor or mod of k"),
        (fo.Scheme("w -= step*where(cos(pi*k) > 0, 0, 1)*grad(w)"), "no power series"),
        (fo.Scheme("w -= step*where(cos(k) > 0.999999, 0, 1)*grad(w)"), "no power series"),
        (fo.Scheme("w -= step*where((-1)^k > 0, 0, 1)*grad(w)"), "no power series"),
        (fo.Scheme("w -= step*(2 + (-1)^k)*grad(w)"), "no power series"),
    ],
)
def test_a_rule_without_a_limit_says_why(scheme, reason):
    with pytest.raises(ValueError, match=f"{reason}.*dynamics="):
        scheme.dynamics()
    assert scheme.order is None


@pytest.mark.parametrize(("first", "power"), [("grad(w)", 2), (0, 1)])
def test_the_predicted_error_covers_the_first_steps(first, power):
    """On w' = -w, the first step of this method is off by step^2/2 from full memory, and by 11/12 step from none."""
    rule = "g = grad(w); theta -= step*(23*g - 16*a + 5*b)/12; b = a; a = g"
    scheme, step = fo.Scheme(rule, state={"a": first, "b": first}), np.array([2e-3, 1e-3])
    predicted = fo.compare(fo.Problem("w^2/2", "w^2/2"), 1, 1, step=step, schemes=[scheme]).predicted["scheme"]
    np.testing.assert_allclose(predicted, {2: 1 / 2, 1: 11 / 12}[power] * step**power, rtol=0.01)


def test_a_limit_asks_for_a_parameter_that_has_no_value():
    scheme = fo.Scheme("v = b*v - step*grad(w); theta += v", state={"v": 0}, params={"b": None})
    for ask in (scheme.dynamics, lambda: scheme.order):
        with pytest.raises(fo.FormulaError, match=r"with_params\(b="):
            ask()
    assert scheme.with_params(b=0.5).order == 1


@pytest.mark.parametrize("factor", ["exp(-t)", "2^(-t)", "1/(1 + t)^t", "1/E^(t + 1)", "exp(1)*E"])
def test_a_limit_keeps_the_rules_coefficient(factor):
    scheme = fo.Scheme(f"theta = theta - step*grad(w)*({factor})", params={"E": 2})
    elapsed = sp.Integral(sp.sympify(factor, {"E": 2}), ("t", 0, 1)).evalf()
    end = fo.flow(fo.Problem("w^2/2", "w^2/2"), 1, t=1, dynamics=scheme.dynamics()).final
    assert np.allclose(end, np.exp(-float(elapsed)), rtol=1e-7)


@pytest.mark.parametrize(
    "rule",
    [
        "theta = theta - step*(grad(w) + p)",
        "theta = theta - step*(A.T @ (A @ w - 1))",
        "v = p*v + w^p; theta = theta - step*v",
        "v = p*v + exp(-w^2) + p; theta = theta - step*v",
        "theta = theta - step*(grad(w) - grad(0*w))",
        "theta = theta - step*(grad(w) - grad(p + 0*w))",
        "theta = theta - step*grad(w)*mean(A @ w)",
        "theta = theta - step*(A.T @ (A @ w - b))/len(b)",
        "theta = theta - step*grad(w)*mean(w @ B)",
    ],
)
def test_constant_vectors_and_functions_in_memory_have_modified_equations(rule):
    params = {"p": 0.4, "A": np.arange(6).reshape(3, 2) / 9, "b": [1, 2, 3], "B": np.ones((2, 5))}
    scheme = fo.Scheme(rule, state={"v": 0} if "v" in rule else None, params=params)
    coarse, fine = distances(*PROBLEMS["entropic"], scheme, 1, [0.002, 0.001])
    assert coarse / fine == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("lines", ["u = sin(u);" * 190, "u = sin(u) + cos(u);" * 190, "u = (9*u)^99;" * 20])
def test_lines_that_grow_without_bound_when_written_out_are_refused(lines):
    with pytest.raises(fo.TooLargeError, match="written out"):
        fo.Scheme(f"u = w; {lines} theta = theta - step*u").dynamics(1)
    with pytest.raises(fo.TooLargeError, match="written out"):
        fo.flow(*PROBLEMS["entropic"], t=1, dynamics=fo.Dynamics(f"u = w; {lines} theta' = -u"))


@pytest.mark.parametrize(
    ("rule", "state"),
    [
        ("v = v/2 - step*grad(w); theta = theta + v", {"v": 0.1}),
        ("z = z - step*grad(w); theta = z", {"z": 0}),
        ("theta -= where(k <= 3, 0.1, step)*grad(w)", None),
        ("theta -= where(k == 70, 0.1, step)*grad(w)", None),
        ("theta -= (0.1^k + step)*grad(w)", None),
        ("s = where(k <= 1500, 0.99999*s, s); theta -= step*s*grad(w)", {"s": 1}),
        ("a += b^k*w; theta -= step*(grad(w) + w - a)", {"a": 0}),
    ],
)
def test_a_rule_that_jumps_at_its_start_claims_no_order(rule, state):
    scheme = fo.Scheme(rule, state=state, params={"b": 0.1})
    assert scheme.order is None
    assert distances(*PROBLEMS["entropic"], scheme, 0, [1e-4]) < 1e-3


@pytest.mark.parametrize(
    ("rule", "state", "end"),
    [
        ("a = b; b = a; theta -= step*a*grad(w)", {"a": 1, "b": 2}, 3 * np.exp(-2)),
        ("s = where(k == 1, 2*norm(grad(w)), s); theta -= step*grad(w)/s", {"s": 1}, 3 * np.exp(-1 / 6)),
        ("s = where(k <= 200, 0.99*s, s); theta -= step*s*grad(w)", {"s": 1}, 3 * np.exp(-(0.99**200))),
        ("a = where(k <= n, (a + w)/2, a); theta -= step*(grad(w) - a)", {"a": 0}, 3 - 3 * (1 - np.exp(-1)) / 2**9),
        ("s += 0.5^k; theta -= step*s*grad(w)", {"s": 1}, 3 * np.exp(-2)),
        ("a = where(k == n, w, a); theta -= step*(grad(w) + w - a)", {"a": 0}, 1.5 + 1.5 * np.exp(-2)),
    ],
)
def test_the_limit_starts_where_the_first_steps_put_a_slow_state(rule, state, end):
    scheme, bowl = fo.Scheme(rule, state=state, params={"n": 9}), fo.Problem("w^2/2", "w^2/2")
    assert scheme.order == 1
    assert fo.flow(bowl, 3, 1, dynamics=scheme.dynamics()).final == pytest.approx(end, rel=1e-7)
    assert fo.run(bowl, scheme, 3, 1e-6, t=1, save="last").final == pytest.approx(end, rel=1e-3)


def test_a_start_that_cannot_be_derived_is_asked_for():
    scheme = fo.Scheme("s = where(k <= 4000, s + 1/4000, s); theta -= step*s*grad(w)", state={"s": 0})
    bowl = fo.Problem("w^2/2", "w^2/2")
    with pytest.raises(fo.FormulaError, match="settled_s"):
        fo.flow(bowl, 1, 1, dynamics=scheme.dynamics())
    assert fo.flow(bowl, 1, 1, dynamics=scheme.dynamics().with_params(settled_s=1)).final == pytest.approx(np.exp(-1))


def test_a_rule_that_divides_by_k_has_no_modified_flow():
    with pytest.raises(ValueError, match="singular at t = 0"):
        fo.modified_flow(PROBLEMS["entropic"][0], fo.Scheme("w -= step*(1 + 1/k^2)*grad(w)"), [1, 1], 1, step=0.01)


def test_a_first_step_of_its_own_does_not_see_the_multipliers():
    rule = "u = where(k == 1, theta, theta + (theta - p)/2) - step*grad(w); p = theta; theta = u"
    coarse, fine = distances(*PROBLEMS["simplex"], fo.Scheme(rule, state={"p": "theta"}), 1, [0.002, 0.001])
    assert coarse / fine == pytest.approx(4, rel=0.05)


def test_a_typeset_equation_begins_with_the_limit():
    text = schemes.heavy_ball().dynamics(2)._repr_latex_()
    assert text.index(r"\nabla F") < text.index(r"\eta") < text.index(r"\eta^{2}")


HEUN = "g = grad(w); slope = (g + grad(primal(theta - step*g)))/2"


@pytest.mark.parametrize(
    ("rule", "order"),
    [
        ("g = grad(w); theta -= step*where(k == 1, g, (3*g - a)/2); a = g", 2),
        ("g = grad(w); theta -= step*where(t > 0, (3*g - a)/2, g); a = g", 2),
        ("g = grad(w); theta -= step*where(b == 0, g, (3*g - a)/2); a = g; b = 1", 2),
        ("g = grad(w); theta -= step*(3*g - a)/2; a = g", 1),
        (
            "g = grad(w); theta -= step*where(k == 1, g, (23*g - 16*a + 5*where(k == 2, 2*a - g, b))/12); b = a; a = g",
            2,
        ),
        (f"{HEUN}; theta -= step*where(k <= 2, slope, (23*g - 16*a + 5*b)/12); b = a; a = g", 3),
        (f"{HEUN}; theta -= step*min(1, k/20)*slope", 1),
        (f"{HEUN}; theta -= step*(1 - 0.5^k)*slope", 1),
        (f"{HEUN}; theta -= step*where(k < 6, g, slope)", 2),
    ],
)
def test_the_order_counts_the_first_steps(rule, order):
    scheme = fo.Scheme(rule, state={name: 0 for name in "ab" if f"{name} =" in rule})
    study = fo.compare(*PROBLEMS["entropic"], t=0.5, schemes=[scheme], step=[5e-4, 2.5e-4])
    errors = study.error["scheme"]
    assert scheme.order == order
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.05)
    assert study.predicted["scheme"][0] == pytest.approx(errors[0], rel=0.05)


@pytest.mark.parametrize("name", ["adams_bashforth", "optimistic", "delayed"])
def test_memory_that_is_passed_on_keeps_high_orders(name):
    coarse, fine = distances(*PROBLEMS["entropic"], RULES[name], 3, np.array([1 / 128, 1 / 256]))
    assert np.log2(coarse / fine) == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_that_converges_has_an_order(name):
    assert RULES[name].order in (1, 2)


@pytest.mark.parametrize(
    "rule",
    [
        "theta = theta - step*dual(w, grad(w))",
        "theta = dual(w - step*grad(w))",
        "theta = theta - step*solve(w, dual(w, grad(w)))",
    ],
)
@pytest.mark.parametrize("terms", [0, 1])
def test_solve_does_not_undo_the_metric_under_equalities(rule, terms):
    coarse, fine = distances(*PROBLEMS["simplex"], fo.Scheme(rule), terms, [0.002, 0.001], t=0.1)
    assert coarse / fine == pytest.approx(2 ** (terms + 1), rel=0.05)


def test_a_rule_that_sees_the_multipliers_has_only_a_limit_under_equalities():
    scheme, (problem, w0) = fo.Scheme("theta = theta - step*(grad(w) + w*theta)"), PROBLEMS["simplex"]
    coarse, fine = distances(problem, w0, scheme, 0, np.array([1 / 512, 1 / 1024]))
    assert coarse / fine == pytest.approx(2, abs=0.05)
    derived = pickle.loads(pickle.dumps(scheme.dynamics(1).with_params(step=0.1)))
    for derive in (
        lambda: fo.modified_field(problem, scheme),
        lambda: fo.modified_flow(problem, scheme, w0, 1, step=0.1),
        lambda: fo.flow(problem, w0, 1, dynamics=derived),
    ):
        with pytest.raises(ValueError, match="not linear in theta"):
            derive()
    coarse, fine = distances(*PROBLEMS["entropic"], scheme, 1, np.array([1 / 512, 1 / 1024]))
    assert coarse / fine == pytest.approx(4, abs=0.1)


def test_a_parameter_may_have_the_name_of_a_constant():
    scheme = fo.Scheme("v = pi*v - np.pi*step*grad(w); theta = theta + v", state={"v": 0}, params={"pi": 0.5})
    flow = fo.flow(fo.Problem("w^2/2", "w^2/2"), 1, 0.1, dynamics=scheme.dynamics())
    assert np.isclose(flow.final, np.exp(-0.2 * np.pi), rtol=1e-7)


def test_a_state_of_another_length_than_the_point_says_so():
    with pytest.raises(fo.FormulaError, match="'y' has the point's length"):
        fo.Scheme("y = y + step*A @ w; w = w - step*A.T @ y", state={"y": 0}, params={"A": np.ones((3, 2))})


def test_a_running_mean_forgets_its_first_value():
    scheme = fo.Scheme("w -= step*grad(w); mean += (w - mean)/k", state={"mean": 0})
    flow = fo.flow(fo.Problem("w^2/2", "w^2/2"), 3, 2, dynamics=scheme.dynamics())
    assert flow.state["mean"][-1] == pytest.approx(3 * (1 - np.exp(-2)) / 2, rel=1e-8)


def test_the_prediction_passes_over_a_term_that_spares_the_point():
    rule = "p -= step/2*grad(w); w += step*p; p = exp(-step)*(p - step/2*grad(w))"
    study = fo.compare(*PROBLEMS["entropic"], t=0.2, schemes=[fo.Scheme(rule, state={"p": 0})], step=[4e-3, 2e-3, 1e-3])
    np.testing.assert_allclose(study.predicted["scheme"], study.error["scheme"], rtol=0.01)


@pytest.mark.parametrize("rtol", [1e-9, 1e-12])
def test_the_default_method_follows_adams_limit_along_its_thin_layer(rtol):
    # Each coordinate moves at the speed 1 until it arrives, and x then follows y.
    problem = fo.Problem("(x^2 + y^2)/2", "(x - y/2)^2 + (y - 4)^2")
    flow = fo.flow(problem, [1, 0], [0.5, 2], dynamics=schemes.adam().dynamics(), rtol=rtol)
    np.testing.assert_allclose(flow.w, [[0.5, 0.5], [1, 2]], atol=1e-6)


def test_adams_first_term_is_finite_where_a_slope_is_zero():
    flow = fo.modified_flow(fo.Problem("(x^2 + y^2)/2", "x^2 + y^2"), RULES["adam"], [1, 0], 0.5, step=0.01)
    assert flow.ok
    assert flow.final[1] == 0


@pytest.mark.parametrize(
    "rate", ["grad(grad(w)/norm(grad(w)) + w)", "where(t < 1, 1, 2)*dot(grad(w), w)*grad(w)", "cos(pi*t)*grad(w)"]
)
def test_a_limit_is_written_as_its_rule_was(rate):
    assert str(fo.Scheme(f"w -= step*{rate}").dynamics()) == f"w' = -{rate}"
