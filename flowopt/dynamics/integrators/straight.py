"""One run through SciPy's LSODA in a single call, with no Python between its steps.

This is the quick way, for the usual case. At any sign of trouble it gives up, and the run is taken stepwise.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.integrators.adapter import LEAST_RTOL, Adapter, quiet_solvers
from flowopt.dynamics.integrators.segment import Options, Request, Segment
from flowopt.dynamics.system import System
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine
from flowopt.progress import progress

_MOST_EVALUATIONS = 10_000
# With fewer numbers than this in a slope, all of those are over before a progress bar would show.
_WORTH_A_BAR = 100_000
# The call does not tell where its steps ended. So it reports at these fractions of the horizon, which crowd
# towards the start, where a gradient flow is fastest.
_FRACTIONS = np.concatenate([np.geomspace(1e-7, 1 / 32, 57)[:-1], np.arange(4, 129) / 128])


def integrate(system: System, state: np.ndarray, request: Request, options: Options) -> Segment | None:
    """Integrate from one state (d,), or give None."""
    from scipy.integrate import LSODA, odeint

    times = request.times
    if times is None:
        times = request.end * (_FRACTIONS if request.every_step else _FRACTIONS[-1:])
    adapter = Adapter(system, state, options._replace(method=LSODA))
    trial, out, budget = adapter.trial, np.empty_like(state), np.array([float(_MOST_EVALUATIONS)])
    watched = _watched_slope(
        rate=adapter.rate, tolerance=adapter.tolerance, allowed=adapter.allowed, peak=adapter.peak, d=len(state)
    )
    evaluate = watched.prepared(1, out, trial, adapter.trial_w, budget)

    def slope(_t: float, state: np.ndarray) -> np.ndarray:
        trial[...] = state
        evaluate()
        return out

    def slow_slope(t: float, state: np.ndarray) -> np.ndarray:
        show(t)
        return slope(t, state)

    with quiet_solvers(), progress("flow", request.end) as show:
        states, report = odeint(
            slow_slope if watched.callbacks or watched.size > _WORTH_A_BAR else slope,
            state,
            np.append(0.0, times),
            Dfun=adapter.jacobian if system.has_jacobian else None,
            full_output=True,
            rtol=LEAST_RTOL,
            atol=adapter.allowed,
            tcrit=[request.end],
            h0=min(adapter.first_step(), request.end),
            mxstep=_MOST_EVALUATIONS,
            tfirst=True,
        )
    watched.raise_pending()
    steps = report["nst"][-1:].astype(np.int64)
    if not (budget[0] > 0 and report["message"] == "Integration successful." and steps <= options.max_steps):
        return None
    states = states[1:]
    w = apply(system.view, Layout(len(state)), len(state), states)
    if not np.isfinite(w).all():
        return None
    count = np.array([len(times) if request.every_step or request.times is not None else 0])
    end, outcome = np.array([request.end]), np.zeros(1, np.int64)
    return Segment(times[None].copy(), w[None], states[None], count, end, w[-1:], states[-1:], outcome, steps)


@routine
def _watched_slope(
    _: int,
    out: Floats,
    state: Floats,
    w: Floats,
    budget: Floats,
    *,
    rate: Routine,
    tolerance: Routine,
    allowed: Floats,
    peak: Floats,
    d: int,
) -> None:
    """The slope, while the tolerances follow the state. Once anything is wrong it is zero, which ends soon."""
    budget[0] -= 1.0
    if budget[0] > 0.0:
        call(rate, 1, out, state, w)
        if budget[0] % 4.0 == 0.0:
            call(tolerance, 1, allowed, state, w, peak)
    for i in range(d):
        out[i] = -out[i]
        if not abs(out[i]) + abs(w[i]) + allowed[i] < math.inf:
            budget[0] = 0.0
    if budget[0] <= 0.0:
        for i in range(d):
            out[i], allowed[i] = 0.0, 1e100
