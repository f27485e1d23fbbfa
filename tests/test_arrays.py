"""Masks, coarse types, odd containers and shared memory, at each door that takes an array."""

import pickle
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import flowopt as fo

PROBLEM = fo.Problem("x*log(x) + y*log(y)", "x + 3*y")
ROWS = fo.Objective("z*w", data={"z": [1, 2, 4]})
DOORS = {
    "point": PROBLEM.objective,
    "theta": PROBLEM.geometry.inverse_gradient,
    "start": lambda a: fo.flow(PROBLEM, a, 1).final,
    "batch": lambda a: PROBLEM.field([a, [1, 1]]),
    "times": lambda a: fo.flow(PROBLEM, [1, 1], a).w,
    "steps": lambda a: fo.mirror_descent(PROBLEM, [1, 1], a, steps=1).final,
    "schedule": lambda a: fo.Schedule(a).values,
    "box": lambda a: fo.Box(a, 5).low,
    "affine": lambda a: fo.Affine(a, 1).A,
    "target": lambda a: fo.Affine(np.eye(2), a).b,
    "parameter": lambda a: fo.Objective("dot(c, w)", params={"c": a})([1, 10]),
    "data": lambda a: ROWS.with_data(z=a)(1),
    "gradient": lambda a: fo.Objective.from_functions(sum, lambda _: a).gradient([1, 1]),
}


class Tensor:
    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2], np.float32)


@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_masks_and_what_is_no_number_are_refused(door):
    for masked in np.ma.array([1.0, 2], mask=[0, 1]), np.ma.masked_equal([1, 2], 2), [1, np.ma.masked]:
        with pytest.raises(ValueError, match="masked"):
            door(masked)
    for other in np.array([1, 2], "m8[s]"), np.array([1, 2j]), ["1", "2"], {1, 2}, iter([1, 2]):
        with pytest.raises(ValueError, match="real number"):
            door(other)


@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_the_container_and_the_type_do_not_matter(door):
    expected = door([1.0, 2.0])
    for given in (
        *(np.array([1, 2], kind) for kind in (np.uint8, np.float16, ">f8", np.longdouble, object)),
        *(np.ma.array([1.0, 2]), np.array([2.0, 0, 1])[::-2], np.frombuffer(np.array([1.0, 2]).tobytes())),
        *([Fraction(1), Decimal(2)], range(1, 3), pd.Series([1, 2], dtype="Int64"), Tensor()),
    ):
        assert np.array_equal(door(given), expected)


def test_the_layout_of_a_matrix_does_not_matter():
    matrix = np.asfortranarray([[1.0, 2], [3, 4]])
    for given in matrix, matrix.astype(int), matrix.view(np.matrix), pd.DataFrame(matrix, columns=["x", "y"]):
        assert PROBLEM.objective(given).tolist() == [7, 15]
        assert fo.flow(PROBLEM, given, 1).final == pytest.approx(matrix * np.exp([-1, -3]))
        assert fo.Objective("sum(A @ w)", params={"A": given})([1, 10]) == 64
        assert fo.Objective("dot(a, w)", data={"a": given})([1, 10]) == 32
        assert fo.potentials.euclidean().project([0, 0], fo.Affine(given, [21, 43])) == pytest.approx([1, 10])


def test_a_masked_choice_of_rows_is_refused():
    with pytest.raises(ValueError, match="masked"):
        ROWS.on_rows(np.ma.masked_equal([0, 1], 1))


def test_integers_are_not_read_as_the_bits_of_floats():
    assert PROBLEM.objective._values_at(np.array([1, 2])) == 7


def test_changing_an_input_changes_nothing():
    w0, times, step, c, high = (np.array([1.0, 2.0]) for _ in range(5))
    constraint, domain = [fo.Box(0, high)], {"x": [0, 5]}
    f, psi = fo.Objective("dot(c, w)", params={"c": c}), fo.Potential("a*x^2", params={"a": 1}, domain=domain)
    problem = fo.Problem("sum(w^2)/2", f, constraint)
    flow, md = fo.flow(PROBLEM, w0, times, save="last"), fo.mirror_descent(PROBLEM, w0, step, steps=1)
    for array in w0, times, step, c, high:
        array[:] = 7
    constraint.clear()
    domain["x"][1] = 1
    assert flow.t.tolist() == [2]
    assert flow(1) == pytest.approx([1, 2] * np.exp([-1, -3]))
    assert md.step.tolist() == [1, 2]
    assert f([1, 1]) == 3
    assert problem.with_params().constraint[0].high.tolist() == [1, 2]
    assert psi.with_params(a=2)(3) == 18


@pytest.mark.parametrize("carry", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))], ids=["new", "unpickled"])
def test_what_is_shared_is_read_only(carry):
    f = carry(fo.Objective("sum(A @ w) + dot(c, w)", params={"c": [1, 2], "A": sparse.eye_array(2)}))
    run = carry(fo.mirror_descent(PROBLEM, [[1, 1], [2, 2]], 0.1, steps=2))
    box, plane = carry(fo.Box([0, 0], 1)), carry(fo.Affine(sparse.eye_array(2), 1))
    kept = [getattr(run, name) for name in ("t", "w", "final", "dual", "value", "average", "step", "stopped_at")]
    for array in *kept, run[0].w, f.params["c"], f.params["A"].data, box.low, plane.b, plane.A.data:
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
    run([0.1])[...] = 0
    assert run([0.1]).all()


def test_a_schedule_and_a_tableau_are_read_only():
    assert not fo.Schedule([1, 2]).values.flags.writeable
    assert not fo.RungeKutta("heun", "dual")._tableau.b.flags.writeable


@pytest.mark.parametrize("kind", [np.float32, np.float16])
def test_rounded_weights_are_on_the_simplex(kind):
    problem = fo.Problem(fo.potentials.entropy(), "x + 2*y + 3*z", fo.Simplex())
    thirds, expected = np.full(3, 1 / 3, kind), np.exp([-1, -2, -3]) / np.exp([-1, -2, -3]).sum()
    for start in thirds, list(thirds), pd.DataFrame([thirds], columns=list("zyx")):
        assert fo.Simplex().contains(start)
        flow = fo.flow(problem, start, 1)
        assert flow.final.ravel() == pytest.approx(expected)
        assert flow.w.sum(axis=-1) == pytest.approx(1, abs=1e-14)
    for off in thirds.astype(float), thirds * kind(1 + 20 * np.finfo(kind).eps):
        with pytest.raises(fo.DomainError, match="outside"):
            fo.flow(problem, off, 1)


@pytest.mark.parametrize("kind", [np.float32, np.float16])
@pytest.mark.parametrize("seed", range(4))
def test_rounded_marginals_have_a_plan(kind, seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.dirichlet(np.ones(3)), rng.dirichlet(np.ones(4))
    sums = np.vstack([np.kron(np.eye(3), np.ones(4)), np.kron(np.ones(3), np.eye(4))])
    marginals, plan, eps = np.append(rows, columns), np.outer(rows, columns).ravel(), float(np.finfo(kind).eps)
    plans = pickle.loads(pickle.dumps(fo.Affine(sparse.csr_array(sums) if seed % 2 else sums, marginals.astype(kind))))
    problem = fo.Problem(fo.potentials.entropy(), "sum(w^2)", plans)
    for start in plan, plan.astype(kind):
        run = fo.mirror_descent(problem, start, 0.5, steps=2)
        assert run.w[0] == pytest.approx(plan, rel=4 * eps)
        assert sums @ run.final == pytest.approx(marginals, rel=2 * eps)
    with pytest.raises(ValueError, match="empty"):
        fo.Affine(sums, np.append(rows, columns * (1 + 40 * eps)).astype(kind))


@pytest.mark.parametrize("seed", range(8))
def test_rows_that_are_dependent_up_to_their_rounding_count_once(seed):
    rng = np.random.default_rng(seed)
    a, point = rng.normal(size=(3, 5)).astype(np.float32), rng.normal(size=5)
    for b in np.float32([0, 0, 1]), rng.normal(size=3).astype(np.float32):
        redundant = fo.Affine(np.vstack([a, a[0] + a[1], 3 * a[0]]), np.append(b, [b[0] + b[1], 3 * b[0]]))
        nearest = point + np.linalg.lstsq(a.astype(float), b - a @ point)[0]
        assert fo.potentials.euclidean().project(point, redundant) == pytest.approx(nearest, abs=1e-5)


@pytest.mark.parametrize(
    ("constraint", "start"),
    [
        (fo.Box(0, 0.1), np.float32([0.1, 0])),
        (fo.Box(np.float32(0.1), 1), [0.1, 0.5]),
        (fo.Ball(1), np.float32([0.6, 0.8])),
        (fo.Ball(np.float32(0.7), np.inf), [0.7, 0]),
        (fo.Sublevel(0.5), np.float32([0.6, 0.8])),
        (fo.Simplex(), np.float32([0.6, 0.4, 0])),
        ([fo.Affine([1, 2, 3], 1.4), fo.Box(0, 0.6)], np.float32([0.6, 0.4, 0])),
    ],
)
def test_a_rounded_start_is_moved_onto_its_set_and_keeps_its_zeros(constraint, start):
    problem = fo.Problem("sum(w^2)/2", "sum(w^2)/2", constraint)
    first = fo.mirror_descent(problem, start, 0.1, steps=1).w[0]
    assert first == pytest.approx(start, rel=3e-7, abs=0)
    assert problem._space.contains(first[None])[0]


def test_matrices_are_symmetric_up_to_their_rounding():
    matrix = np.float32([[2, 0.3], [0.3, 1]])
    matrix[0, 1] = np.nextafter(matrix[0, 1], 1)
    assert fo.Metric(matrix, variables="x, y")([0, 0]) == pytest.approx(matrix, rel=1e-6)
    assert fo.strong_convexity(fo.potentials.mahalanobis(matrix), None, norm=matrix).value == pytest.approx(1)
    with pytest.raises(ValueError, match="symmetric"):
        fo.strong_convexity("x^2 + y^2", None, norm=1e-10 * np.array([[2, 1], [0, 2]]))


def test_a_rounded_time_may_be_the_end():
    assert fo.flow(PROBLEM, [1, 1], 0.1)(np.float32(0.1)) == pytest.approx(np.exp([-0.1, -0.3]))
