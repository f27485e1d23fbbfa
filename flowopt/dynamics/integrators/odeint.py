"""One run through SciPy's LSODA in a single call, with no Python between its steps.

This is the quick way, for the usual case. At any sign of trouble it gives up, and the run is taken stepwise.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.integrators.adapter import LEAST_RTOL, Adapter, quiet_solvers
from flowopt.dynamics.integrators.segment import Options, Request, Runs, Segment
from flowopt.dynamics.system import System
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.progress import progress

_MOST_EVALUATIONS = 10_000
# With fewer numbers than this in a slope, all of those are over before a progress bar would show.
_WORTH_A_BAR = 100_000
# The call does not tell where its steps ended. So it reports at these fractions of the horizon, which crowd
# towards the start, where a gradient flow is fastest.
_FRACTIONS = np.concatenate([np.geomspace(1e-7, 1 / 32, 57)[:-1], np.arange(4, 129) / 128])
# The cells that Python shares with the watched slope.
_BUDGET, _TIME, _LAST_TIME, _VERDICT = range(4)


def integrate(system: System, run: Runs, request: Request, options: Options) -> Segment | None:
    """Integrate one run, or give None."""
    from scipy.integrate import LSODA, odeint

    times = request.times
    if times is None:
        times = request.end * (_FRACTIONS if request.every_step else _FRACTIONS[-1:])
    adapter, state = Adapter(system, run, options._replace(method=LSODA)), run.states[0]
    trial, out, cells = adapter.trial, np.empty_like(state), np.array([_MOST_EVALUATIONS, 0.0, 0.0, 0.0])
    review = adapter.review
    watched = _watched_slope(
        rate=adapter.rate,
        on_state=adapter.on_state,
        allowed=adapter.allowed,
        on_w=adapter.on_w,
        review=review.routine,
        has_features=review.has_features,
        start=review.start,
        middle=review.middle,
        last=np.zeros(2 * len(state)),
        d=len(state),
    )
    evaluate = watched.prepared(1, out, trial, adapter.trial_w, cells)

    def slope(_t: float, state: np.ndarray) -> np.ndarray:
        trial[...] = state
        evaluate()
        return out

    def timed_slope(t: float, state: np.ndarray) -> np.ndarray:
        if is_slow:
            show(t)
        cells[_TIME] = t
        trial[...] = state
        evaluate()
        return out

    is_slow = watched.callbacks or watched.size > _WORTH_A_BAR
    with quiet_solvers(), progress("flow", request.end) as show:
        states, report = odeint(
            timed_slope if is_slow or review.routine else slope,
            state,
            np.append(0.0, times),
            # If a user's function runs LSODA too, this one loses its callbacks. Without the Jacobian's it crashes.
            Dfun=adapter.jacobian if system.has_jacobian and not watched.callbacks else None,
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
    has_heard_all = cells[_BUDGET] > 0 and _MOST_EVALUATIONS - cells[_BUDGET] >= report["nfe"][-1]
    if not (has_heard_all and report["message"] == "Integration successful." and steps <= options.max_steps):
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
    cells: Floats,
    *,
    rate: Routine,
    on_state: Routine,
    allowed: Floats,
    on_w: Floats,
    review: Routine | None,
    has_features: bool,
    start: Floats,
    middle: Floats,
    last: Floats,
    d: int,
) -> None:
    """The slope, while the tolerances follow the state. Once anything is wrong it is zero, which ends soon.

    Each move to another time is reviewed as a step, whether or not LSODA goes on to accept it.
    """
    is_first = cells[_BUDGET] == _MOST_EVALUATIONS
    cells[_BUDGET] -= 1.0
    if cells[_BUDGET] > 0.0:
        call(rate, 1, out, state, w)
        if cells[_BUDGET] % 4.0 == 0.0:
            call(on_state, 1, allowed, state, w, on_w)
        if review and (is_first or cells[_TIME] != cells[_LAST_TIME]):
            step, cells[_LAST_TIME] = cells[_TIME] - cells[_LAST_TIME], cells[_TIME]
            if not is_first:
                for i in range(d * has_features):
                    middle[i] = 0.5 * (last[i] + state[i]) + 0.125 * step * (last[d + i] - out[i])
                call(review, 1, at(cells, _VERDICT), state, w, on_w)
            copy(start, w, d * has_features)
            copy(last, state, d)
            copy(at(last, d), out, d)
    for i in range(d):
        if not (abs(out[i]) + abs(w[i]) + allowed[i] < math.inf and 0.0 <= cells[_VERDICT] <= 1.0):
            cells[_BUDGET] = 0.0
    if cells[_BUDGET] <= 0.0:
        for i in range(d):
            out[i], allowed[i] = 0.0, 1e100
