"""One run through SciPy's LSODA in a single call, with no Python between its steps.

This is the quick way, for the usual case. At any sign of trouble it gives up, and the run is taken stepwise.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flowopt.dynamics.integrators.adapter import LEAST_RTOL, Adapter, quiet_solvers
from flowopt.dynamics.integrators.review import Review
from flowopt.dynamics.integrators.segment import Options, Request, Runs, Segment
from flowopt.dynamics.system import System
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.progress import progress

# After each so many evaluations, it goes on only if it is on course to end within `_MOST_EVALUATIONS`.
_WINDOW, _MOST_EVALUATIONS = 10_000, 100_000
# So many of LSODA's short steps are reviewed as one, and one by one only if that fails.
_MERGED = 8
# With fewer numbers than this in a slope, a window is over before a progress bar would show.
_WORTH_A_BAR = 100_000
# The call does not tell where its steps ended. So it reports at these fractions of the horizon, which crowd
# towards the start, where a gradient flow is fastest.
_FRACTIONS = np.concatenate([np.geomspace(1e-7, 1 / 32, 57)[:-1], np.arange(4, 129) / 128])
# The cells that Python shares with the watched slope.
_COUNT, _TIME, _WINDOW_START, _MOVES, _VERDICT, _HAS_FAILED, _END = range(7)


class _Bound(NamedTuple):
    adapter: Adapter
    watched: Routine
    judge: Routine | None


def _bind(adapter: Adapter) -> _Bound:
    review, d = adapter.review, adapter.d
    shared = {"moves": np.zeros((_MERGED + 1, 3 * d + 1)), "on_w": adapter.on_w, "d": d}
    judge = review.routine and _judge(review=review, **shared)
    watched = _watched_slope(
        rate=adapter.rate, on_state=adapter.on_state, allowed=adapter.allowed, judge=judge, **shared
    )
    return _Bound(adapter, watched, judge)


def integrate(system: System, run: Runs, request: Request, options: Options) -> Segment | None:
    """Integrate one run, or give None."""
    from scipy.integrate import LSODA, odeint

    times = request.times
    if times is None:
        times = request.end * (_FRACTIONS if request.every_step else _FRACTIONS[-1:])
    state, d, pool = run.states[0], run.states.shape[1], system.problem._pool
    key = system.key and (system.key, d, options)
    if bound := pool.take(key):
        bound.adapter.begin(run)
    else:
        bound = _bind(Adapter(system, run, options._replace(method=LSODA)))
    adapter, watched, judge = bound
    trial, out, cells, review = adapter.trial, np.empty_like(state), np.zeros(7), adapter.review
    cells[_END] = request.end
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
    if judge:
        judge(1, cells)
    watched.raise_pending()
    steps = report["nst"][-1:].astype(np.int64)
    has_heard_all = not cells[_HAS_FAILED] and cells[_COUNT] >= report["nfe"][-1]
    if not (has_heard_all and report["message"] == "Integration successful." and steps <= options.max_steps):
        return None
    states = states[1:]
    w = apply((lambda _: adapter.view) if len(states) == 1 else system.view, Layout(d), d, states)
    pool.give(key, bound, watched.size)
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
    judge: Routine | None,
    moves: Floats,
    d: int,
) -> None:
    """The slope, while the tolerances follow the state. Once anything is wrong it is zero, which ends soon.

    Each move to another time is kept for review, whether or not LSODA goes on to accept it: its state, slope, point
    and time.
    """
    cells[_COUNT] += 1.0
    if cells[_COUNT] % _WINDOW == 0.0:
        reach = (cells[_TIME] - cells[_WINDOW_START]) * (_MOST_EVALUATIONS - cells[_COUNT]) / _WINDOW
        cells[_HAS_FAILED] += not cells[_TIME] + reach > cells[_END]
        cells[_WINDOW_START] = cells[_TIME]
    if not cells[_HAS_FAILED]:
        call(rate, 1, out, state, w)
        if cells[_COUNT] % 4.0 == 0.0:
            call(on_state, 1, allowed, state, w, on_w)
        move = at(moves, int(cells[_MOVES]) * (3 * d + 1))
        if judge and (not cells[_MOVES] or cells[_TIME] != move[-1]):
            copy(move, state, d)
            copy(at(move, d), out, d)
            copy(at(move, 2 * d), w, d)
            move[3 * d] = cells[_TIME]
            cells[_MOVES] += 1.0
            if cells[_MOVES] > _MERGED:
                call(judge, 1, cells)
    for i in range(d):
        cells[_HAS_FAILED] += not abs(out[i]) + abs(w[i]) + allowed[i] < math.inf
    if cells[_HAS_FAILED]:
        for i in range(d):
            out[i], allowed[i] = 0.0, 1e100


@routine
def _judge(_: int, cells: Floats, *, review: Review, on_w: Floats, moves: Floats, d: int) -> None:
    """Review the moves that were kept, and keep only the last."""
    width, count = 3 * d + 1, int(cells[_MOVES]) - 1
    for k in range(count + (count > 0)):
        first, last = at(moves, max(k - 1, 0) * width), at(moves, (k or count) * width)
        for i in range(d * review.has_features):
            bend = 0.125 * (last[3 * d] - first[3 * d]) * (first[d + i] - last[d + i])
            review.start[i], review.middle[i] = first[2 * d + i], 0.5 * (first[i] + last[i]) + bend
        call(review.routine, 1, at(cells, _VERDICT), last, at(last, 2 * d), on_w)
        is_sound = 0.0 <= cells[_VERDICT] <= 1.0
        if is_sound and not k:
            break
        cells[_HAS_FAILED] += k > 0 and not is_sound
    copy(moves, at(moves, max(count, 0) * width), width)
    cells[_MOVES] = 1.0
