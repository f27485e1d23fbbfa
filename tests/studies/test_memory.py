"""Rules whose states do not come to one fixed point: counters, alternating signs, running maxima and sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flowopt as fo

pytestmark = pytest.mark.filterwarnings("error")

# Its curvature at the minimizer 1 is 2, and gradient descent doubles at 1 and at sqrt(5) - 1.
WELL = fo.Problem("w^2/2", "w^4/4 - w^2/2")
GRID = np.linspace(0.05, 2.2, 12)
LOOKAHEAD = (
    "f = w - step*grad(w); c += 1; s = where(c == n, (s + f)/2, s); w = where(c == n, s, f); c = where(c == n, 0, c)"
)


def periods(advance, step, memory):
    """From a plain loop."""
    step, w, orbit = np.array(step), 0.9, []
    for _ in range(30_000):
        direction, *memory = advance(w**3 - w, *memory)
        orbit.append(w := w - step * direction)
    repeats = np.abs(np.array(orbit[-2:-66:-1]) - w) < 1e-8
    return (repeats.argmax(axis=0) + 1) * repeats.any(axis=0)


@pytest.mark.parametrize(
    ("rule", "state", "n"),
    [
        (LOOKAHEAD, {"s": "w", "c": 0}, 5),
        (LOOKAHEAD, {"s": "w", "c": 0}, 5000),
        ("c = -c; theta -= step*(1 + c/n)*grad(w)", {"c": 1}, 2),
        ("c = -c; theta -= step*(1 + c/n)*grad(w)", {"c": "w"}, 2),
        ("c = where(c >= n, 0, c + 1); v = min(c, 1)*v/2 - step*grad(w); w += v", {"v": 0, "c": 0}, 50),
        ("c += s/n; s -= c/n; w -= step*(1 + c/2)*grad(w)", {"c": 1, "s": 0}, 100),
        ("c += 1; w -= step*(n + cos(c))*grad(w)", {"c": 0}, 2),
    ],
)
def test_a_state_that_keeps_time_is_refused(rule, state, n):
    scheme, message = fo.Scheme(rule, state=state, params={"n": n}), r"(state c|cos\(c\).*) keeps changing"
    with pytest.raises(ValueError, match=message):
        fo.critical_step(WELL, scheme, 1)
    with pytest.raises(ValueError, match=message):
        fo.bifurcation(WELL, scheme, 0.9, GRID)


def test_a_round_written_as_one_step():
    lookahead = fo.Scheme("f = w; " + "f -= step*grad(f); " * 5 + "w = (w + f)/2")
    assert fo.critical_step(WELL, lookahead, 1) == pytest.approx((1 + 3**0.2) / 2, rel=1e-8)


@pytest.mark.parametrize(
    ("rule", "first"),
    [
        ("c += 1", "min(1, c/20)"),
        ("c += 1", "where(c < 20, 0.1, 1)"),
        ("c += 2", "1 - 0.9^c"),
        ("c *= 0.9", "1 - c"),
        ("c *= 0.5", "1/(1 - c)"),
        ("c = min(c + 1, 20)", "c/20"),
        ("c = min(900, 1.1*c)", "c/900"),
        ("c = max(c - 0.01, 0)", "1 - c"),
    ],
)
def test_a_clock_that_ceases_to_matter(rule, first):
    scheme = fo.Scheme(f"{rule}; w -= step*({first})*grad(w)", state={"c": 1})
    assert fo.critical_step(WELL, scheme, 1) == pytest.approx(1, rel=1e-8)
    assert_allclose(fo.bifurcation(WELL, scheme, 0.9, [0.2, 1.25]).doublings, [1, 5**0.5 - 1], rtol=1e-7)


def test_a_bias_correction_as_a_running_product():
    scheme = fo.Scheme("p *= 0.5; m = (m + grad(w))/2; theta -= step*m/(1 - p)", state={"p": 1, "m": 0})
    assert fo.critical_step(WELL, scheme, 1) == pytest.approx(3, rel=1e-8)


@pytest.mark.parametrize(
    ("rule", "state", "critical"),
    [
        ("rate = where(k == 10, rate/2, rate); w -= rate*grad(w)", {"rate": "step"}, 4),
        ("rate = where(k == 1, step, rate); w -= rate*grad(w)", {"rate": 0}, 2),
        ("rate = 0.9*rate + 0.1*step; w -= rate*grad(w)", {"rate": 0}, 2),
        ("rate = min(2*rate, step); w -= rate*grad(w)", {"rate": "step/1000"}, 2),
        ("share = 1/2 - 0.9^k/4; p *= share; w -= step*grad(w)/(1 - p*share)", {"p": 1}, 2),
    ],
)
def test_a_number_that_the_first_steps_set(rule, state, critical):
    bowl = fo.Problem("(x^2 + y^2)/2", "x^2/2 + y^2/4")
    assert fo.critical_step(bowl, fo.Scheme(rule, state=state), [0, 0]) == pytest.approx(critical, rel=1e-8)


PATIENT = "g = grad(w); c = where(norm(g) < 0.1, c + 1, 0); w -= step*where(c == 50, 3, 1)*g; c = where(c == 50, 0, c)"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (PATIENT, "state c keeps changing"),
        ("g = grad(w); c = dot(g, g) - c; w -= step*(1 + c/2)*g", "state c keeps changing"),
        ("g = grad(w); c = where(dot(g, g) > 0, 1, c + 1); w -= step*g*c/(c + 3)", "no derivative"),
    ],
)
def test_a_clock_that_the_gradient_sways(rule, message):
    with pytest.raises(ValueError, match=message):
        fo.critical_step(WELL, fo.Scheme(rule, state={"c": 1}), 1)


def test_a_count_that_the_gradient_resets_has_no_doublings():
    with pytest.warns(fo.RunWarning, match="state c"):
        assert not fo.bifurcation(WELL, fo.Scheme(PATIENT, state={"c": 0}), 0.9, GRID, steps=2000).doublings.size


def amsgrad(g, m, v, top, b1=0.9, eps=1e-8):
    m, v = b1 * m + (1 - b1) * g, 0.99 * v + 0.01 * g**2
    return m / (np.sqrt(top := np.maximum(top, v)) + eps), m, v, top


AMSGRAD = fo.Scheme(
    "g = grad(w); m = b1*m + (1 - b1)*g; v = 0.99*v + 0.01*g^2; top = max(top, v); w -= step*m/(sqrt(top) + eps)",
    state={"m": 0, "v": 0, "top": 0},
    params={"b1": 0.9, "eps": 1e-8},
)
ADAGRAD = fo.Scheme("g = grad(w); G += g^2; w -= step*g/sqrt(G)", state={"G": 0})


@pytest.mark.parametrize(
    ("scheme", "advance", "memory"),
    [(AMSGRAD, amsgrad, [0, 0, 0]), (ADAGRAD, lambda g, G: (g / np.sqrt(G + g**2), G + g**2), [0])],
    ids=["amsgrad", "adagrad"],
)
def test_running_maxima_and_sums_keep_the_period_at_one(scheme, advance, memory):
    diagram = fo.bifurcation(WELL, scheme, 0.9, GRID, steps=2000)
    assert_array_equal(periods(advance, GRID, memory), 1)
    assert_array_equal(diagram.period, 1)
    assert not diagram.doublings.size


def test_doublings_that_depend_on_a_running_maximum_are_left_out():
    diagram = fo.bifurcation(WELL, AMSGRAD.with_params(b1=0, eps=0.3), 0.9, [0.05, 0.5])
    assert_array_equal(diagram.period, periods(lambda *x: amsgrad(*x, 0, 0.3), diagram.step, [0, 0, 0]))
    with pytest.warns(fo.RunWarning, match="state top"):
        assert not diagram.doublings.size


def test_a_running_maximum_that_the_point_does_not_feel():
    scheme = fo.Scheme("g = grad(w); top = max(top, g^2/1000); w -= step*g/max(1, top)", state={"top": 0})
    assert_allclose(fo.bifurcation(WELL, scheme, 0.9, [0.2, 1.25]).doublings, [1, 5**0.5 - 1], rtol=1e-7)


@pytest.mark.parametrize(
    ("line", "update", "scale"),
    [
        ("u = max(0.9*u, abs(g)); s = u", lambda g, u: np.maximum(0.9 * u, abs(g)), abs),
        ("u = 0.9*u + 0.1*g^2; s = sqrt(u)", lambda g, u: 0.9 * u + 0.1 * g**2, np.sqrt),
    ],
    ids=["adamax", "rmsprop"],
)
def test_memory_that_fades_keeps_its_doublings(line, update, scale):
    scheme = fo.Scheme(f"g = grad(w); {line}; w -= step*g/(s + 0.5)", state={"u": 0})
    found = fo.bifurcation(WELL, scheme, 0.9, [0.3, 1.8]).doublings
    # AdaMax keeps the period 4 only briefly.
    sides = found[:2].repeat(2) * [0.995, 1.005, 0.9995, 1.0005]
    loop = periods(lambda g, u: (g / (scale(update(g, u)) + 0.5), update(g, u)), sides, [0])
    assert_array_equal(loop, [1, 2, 2, 4])
