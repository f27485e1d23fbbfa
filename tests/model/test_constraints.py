import pickle

import numpy as np
import pytest
from scipy import sparse

import flowopt as fo

P = fo.potentials
SETS = {
    "Simplex()": (fo.Simplex(), [0.5, 0.5], [1.5, -0.5]),
    "Affine(A=[[1, 2]], b=[3])": (fo.Affine([1, 2], 3), [1, 1], [1, 1.0001]),
    "Affine(A=<2 by 2 array>, b=[2, 4])": (fo.Affine(sparse.coo_matrix([[1, 1], [2, 2]]), [2, 4]), [3, -1], [0, 0]),
    "Box(0, [1, inf])": (fo.Box(0, [1, np.inf]), [1, 1e9], [-1e-6, 1]),
    "Ball(5)": (fo.Ball(5), [3, 4], [3, 4.001]),
    "Ball(1, p=inf)": (fo.Ball(1, np.inf), [1, -1], [np.nan, 0]),
}


@pytest.mark.parametrize("text", SETS)
def test_sets_print_pickle_and_know_their_points(text):
    given, inside, outside = SETS[text]
    for constraint in (given, pickle.loads(pickle.dumps(given))):
        assert repr(constraint) == text
        assert constraint.contains([inside, outside]).tolist() == [True, False]


def test_sets_keep_their_own_arrays():
    high = np.ones(2)
    box = fo.Box(0, high)
    high[0] = -1
    assert box.contains([1, 1])
    with pytest.raises(ValueError, match="read-only"):
        box.high[0] = 2
    with pytest.raises(AttributeError):
        box.low = 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fo.Box(1, 0), "empty"),
        (lambda: fo.Box([0, 0], [1, 1, 1]), "shape"),
        (lambda: fo.Box(np.nan, 1), "NaN"),
        (lambda: fo.Ball(0), "positive"),
        (lambda: fo.Ball(1, 0.5), "not convex"),
        (lambda: fo.Sublevel(np.inf), "finite"),
        (lambda: fo.Affine([[1, 1], [2, 2]], [1, 3]), "empty"),
        (lambda: fo.Affine([0, 0], 1), "empty"),
        (lambda: fo.Affine([[1, 1]], [1, 2]), "shape"),
        (lambda: fo.Affine([1, np.inf], 1), "finite"),
        (lambda: fo.Problem("x^2 + y^2", "x", "simplex"), "A constraint is"),
        (lambda: fo.Problem("x^2 + y^2", "x", fo.Simplex), "A constraint is"),
        (lambda: fo.Problem("x^2 + y^2", "x", [fo.Simplex(), fo.Ball(1)]), "one Affine and one Box"),
        (lambda: fo.Problem("x^2 + y^2", "x", fo.Box(0, [1, 1, 1])), "3 coordinates"),
        (lambda: fo.Problem("x^2 + y^2", "x", [fo.Affine([1, 1], 3), fo.Box(0, 1)]), "empty"),
        (lambda: fo.Problem("x^2 + y^2", "x", fo.Sublevel(-1)), "empty"),
        (lambda: fo.Problem(P.entropy(), "sum(w)", fo.Box(-2, -1)), "empty"),
        (lambda: fo.Problem(P.entropy(), "sum(w)", fo.Box(-2, 0)), "empty"),
        (lambda: fo.Problem(P.entropy(), "sum(w)", fo.Affine([1, 1], -1)), "empty"),
        (lambda: fo.Problem(P.burg(), "sum(w)", fo.Affine([1, 2], -1)), "empty"),
        (lambda: fo.Problem(P.burg(), "sum(w)", fo.Affine([1, 0], 0)), "empty"),
        (lambda: fo.Problem(P.burg(), "sum(w)", fo.Affine([[1, 1, 1], [1, 1, 0]], 1)), "empty"),
        (lambda: fo.Problem(P.hellinger(), "sum(w)", fo.Affine([1, 1], 3)), "empty"),
        (lambda: fo.Problem("-log(x - 2) + y^2", "x", fo.Ball(1)), "empty"),
        (lambda: fo.Problem("-log(x - 2) + y^2", "x", fo.Ball(1, 1)), "empty"),
        (lambda: fo.Problem(fo.Metric([["1/x"]], domain=(0, None)), "x", fo.Affine([1], -1)), "empty"),
        (lambda: fo.Problem(fo.Metric([["1 + x^2"]]), "x", fo.Sublevel(1)), "Metric has none"),
    ],
)
def test_bad_sets_are_refused_with_the_cause(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_start_must_be_feasible_and_of_the_constraints_length():
    problem = fo.Problem(P.euclidean(), "sum(w)", fo.Affine([1, 1], 1))
    with pytest.raises(fo.DomainError, match=r"w0\[1\].*outside the constraint"):
        fo.mirror_descent(problem, [[0, 1], [1, 1]], 0.1, steps=1)
    with pytest.raises(ValueError, match="2 coordinates"):
        fo.flow(problem, [1, 0, 0], 1)


def test_only_independent_rows_are_kept():
    rows = np.array([[1.0, 1, 0], [0, 0, 0], [0, 1e-9, 1e-9], [2, 2, 0]])
    matrix, target = fo.Problem(P.euclidean(), "sum(w)", fo.Affine(rows, [1, 0, 1e-9, 2]))._space.equalities(3)
    np.testing.assert_array_equal(matrix, rows[[0, 2]])
    np.testing.assert_array_equal(target, [1, 1e-9])


@pytest.mark.parametrize(
    ("make", "constraint", "has_faces", "in_lanes"),
    [
        (P.entropy, fo.Simplex(), False, True),
        (lambda: "3*x*log(x/2) + 3*y*log(5*y) + y", fo.Simplex(), False, True),
        (lambda: fo.Potential("c*sum(w*log(w/q))", params={"q": [1, 4], "c": 2}), fo.Simplex(), False, True),
        (lambda: "x*log(x) + 2*y*log(y)", fo.Simplex(), False, False),
        (lambda: "x*log(x) + y*log(y) + (x - y)^2", fo.Simplex(), False, False),
        (P.burg, fo.Simplex(), False, False),
        (lambda: P.log_barrier(-np.eye(2), np.zeros(2)), fo.Simplex(), False, False),
        (lambda: "-log(x) - log(y) - log(2 - x - y)", fo.Box(0, 2), False, None),
        (lambda: "-log(x) - log(y) - log(2 - x - y)", fo.Box(0, 1.9), True, False),
        (P.fermi_dirac, fo.Box(0, 1), False, True),
        (P.entropy, fo.Box(0, 0.7), True, True),
        (lambda: P.tsallis(1.5), fo.Simplex(), True, False),
        (P.euclidean, fo.Ball(1), True, True),
    ],
)
def test_structure_is_found_and_batches_agree_with_single_runs(make, constraint, has_faces, in_lanes):
    problem = fo.Problem(make(), "(x - 2)^2 + x*y + y^2", constraint)
    assert problem._space.has_inequalities == has_faces
    assert in_lanes in (None, problem._space.in_lanes)
    share = np.linspace(0.35, 0.65, 5)
    starts = np.c_[share, 1 - share]
    psi = problem.geometry
    for solve in (
        lambda w: fo.mirror_descent(problem, w, 0.1, steps=9),
        lambda w: fo.natural_gradient(problem, w, 0.01, steps=9),
        lambda w: fo.flow(problem, w, 0.5),
    )[: 3 if in_lanes else 1]:
        np.testing.assert_allclose(solve(starts).final, [solve(w).final for w in starts], rtol=1e-7, atol=1e-9)
    run = fo.mirror_descent(problem, starts, 0.1, steps=2)
    np.testing.assert_allclose(run.dual, psi.gradient(run.w), rtol=1e-12, atol=1e-14)


def test_a_projection_stops_at_an_edge_of_finite_slope():
    psi = fo.Potential("x^2 + y^2", domain=(0, None))
    np.testing.assert_allclose(psi.project([3, 0.5], fo.Affine([1, 1], 1)), [1, 0], atol=1e-15)
    assert P.euclidean().project(3, fo.Box(0, 1)) == 1
