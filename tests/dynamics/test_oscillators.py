"""Flows that circle need many steps, but go to a stiff solver only if stability is what limits those."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import ellipj

import flowopt as fo

EUCLID = fo.potentials.euclidean()
NEWTON = fo.Dynamics("w' = v; v' = -friction*v - grad(w)", state={"v": 0}, params={"friction": 0})


@pytest.fixture
def without_scipy(monkeypatch):
    for module in "stepwise", "odeint":
        monkeypatch.delattr(f"flowopt.dynamics.integrators.{module}.integrate")


@pytest.mark.usefixtures("without_scipy")
def test_fast_oscillators_stay_in_compiled_code():
    starts = np.linspace(1, 20, 20)[:, None]
    run = fo.flow(fo.Problem(EUCLID, "w^4/4"), starts, 1000, dynamics=NEWTON, save="last")
    assert_allclose(run.final, starts * ellipj(1000 * starts, 0.5)[1], atol=1e-2)


@pytest.mark.usefixtures("without_scipy")
def test_those_with_too_many_periods_stop_there():
    with pytest.warns(Warning, match="max_steps"):
        run = fo.flow(fo.Problem(EUCLID, "1e6*w^2/2"), np.ones((3, 1)), 1000, dynamics=NEWTON, save="last")
    assert list(run.status) == ["max_steps"] * 3


def test_heavy_friction_is_still_stiff():
    starts = np.array([[1.0], [2.0]])
    run = fo.flow(fo.Problem(EUCLID, "w^2/2"), starts, 1e6, dynamics=NEWTON.with_params(friction=1e6), save="last")
    assert_allclose(run.final, starts / np.e, rtol=1e-6)
