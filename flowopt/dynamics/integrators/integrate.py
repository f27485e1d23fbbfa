"""Which integrator takes which runs, and why a run that got stuck did."""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.integrators import compiled, odeint, stepwise
from flowopt.dynamics.integrators.segment import STIFF, STUCK, Options, Request, Runs, Segment
from flowopt.dynamics.status import DIVERGED, FAILED, LEFT_DOMAIN, MAX_STEPS, SINGULAR
from flowopt.dynamics.system import System
from flowopt.kernels.batch import apply
from flowopt.progress import progress

# SciPy's stiff solvers factor a dense Jacobian. Past the first size they are a last resort, past the second none.
_LARGEST_FOR_SCIPY, _LARGEST_STIFF = 200, 4000
# How many explicit steps are better than starting again in SciPy: fewer if each of them is kept, unless the
# run may be circling, which takes many steps of any method.
_PATIENCE, _PATIENCE_IF_KEPT = 50_000, 1000
# Events grow in number with the coordinates. Each takes a few steps, and starts one of SciPy's solvers afresh.
_STEPS_FOR_FACES, _LARGEST_WITH_FACES = 30, 8
# A step times the fastest rate, in an oscillation. Stability limits it to about 6, and far less shows noise or a kink.
_LEAST_PHASE, _MOST_PHASE = 0.01, 3


def integrate(system: System, starts: Runs, request: Request, options: Options) -> Segment:
    """Integrate some runs over a finite, positive time.

    A run can rush so fast that its steps no longer change t, as when it has crept up to a far well. It then goes on
    with its clock at zero. If it never slows down, its first status stands.
    """
    segment = last = _integrate(system, starts, request, options)
    runs, clock = np.arange(len(segment.outcome)), segment.last_t
    while (rushing := _rushing(system, starts.origins[runs], last)).size:
        runs, clock = runs[rushing], clock[rushing]
        here = starts.select(runs)._replace(states=last.last_state[rushing])
        brief = options._replace(max_steps=min(_PATIENCE_IF_KEPT, options.max_steps))
        last = compiled.integrate(system, here, Request(request.end), brief, compiled.ENDLESS)
        for k in np.flatnonzero((last.outcome != STUCK) & (clock < request.end)):
            run, count = runs[k : k + 1], segment.count[runs[k]]
            times = None if request.times is None else (request.times[count:] - clock[k]).clip(0)
            remainder = request._replace(end=request.end - clock[k], times=times)
            part = integrate(system, here.select([k]), remainder, options)
            for t in part.t[0, : part.count[0]], part.last_t:
                t[:] = np.where(t < remainder.end, t + clock[k], request.end)
            part.steps += segment.steps[run]
            segment.put(run, part, after=count)
        clock = clock + last.last_t
    return segment


def _rushing(system: System, origins: np.ndarray, segment: Segment) -> np.ndarray:
    """The runs that stopped though the field ahead is fast and sound: not at a pole, nor on their way to infinity."""
    if not (runs := segment.outcome.nonzero()[0]).size:
        return runs
    runs = runs[np.isin(segment.outcome[runs], (DIVERGED, SINGULAR, FAILED, STUCK))]
    states, size = segment.last_state[runs], np.abs(segment.last_w[runs]).max(axis=1)
    with np.errstate(all="ignore"):
        rates = rates_at(system, states)
        speed, length = np.abs(rates).max(axis=1), 1e-3 * np.abs(states).max(axis=1)
        ahead = np.abs(rates_at(system, states + length[:, None] * (rates / speed[:, None]))).max(axis=1)
        is_rushing = (speed / 2 < ahead) & (ahead < np.inf) & (length / ahead < 1e-10 * segment.last_t[runs])
    return runs[is_rushing & (size < 1e6 * (1 + np.abs(origins[runs]).max(axis=1)))]


def _integrate(system: System, starts: Runs, request: Request, options: Options) -> Segment:
    states, method = starts.states, options.method
    runs, d = states.shape
    can_be_implicit = d <= _LARGEST_STIFF or system.separable
    has_faces = system.has_faces(d)
    largest = _LARGEST_WITH_FACES * (system.kinks(d) is None) if has_faces else _LARGEST_FOR_SCIPY
    is_single = method == "auto" and runs == 1 and d <= largest
    if is_single and not has_faces and (quick := odeint.integrate(system, starts, request, options)):
        return quick
    if isinstance(method, str) and not is_single:
        patience = (
            _PATIENCE_IF_KEPT if request.every_step and system.descends else _PATIENCE
        ) + _STEPS_FOR_FACES * d * has_faces
        patience = min(patience, options.max_steps)
        segment = compiled.integrate(
            system, starts, request, options, patience if can_be_implicit else compiled.ENDLESS
        )
        if not system.descends and (brisk := _oscillating(system, segment, STIFF)).size:
            # These take many steps of any method.
            explicit = options._replace(method="compiled")
            segment.put(brisk, compiled.integrate(system, starts.select(brisk), request, explicit, compiled.ENDLESS))
            stopped = brisk[segment.outcome[brisk] == MAX_STEPS]
            segment.outcome[np.setdiff1d(stopped, _oscillating(system, segment, MAX_STEPS))] = STIFF
        _explain_stuck(system, states, segment)
        # Stiffness, too, can shrink explicit steps to nothing.
        (remaining,) = np.nonzero((segment.outcome == STIFF) | ((segment.outcome == FAILED) & can_be_implicit))
    else:
        segment, remaining = Segment.empty(runs, 0, d), np.arange(runs)

    if len(remaining):
        from scipy.integrate import DOP853, LSODA

        may_be_quick = (
            isinstance(method, str) and can_be_implicit and not (is_single or has_faces or request.every_step)
        )
        may_be_quick &= d <= _LARGEST_FOR_SCIPY
        if isinstance(method, str):
            options = options._replace(method=LSODA if can_be_implicit else DOP853)
        with progress("flow", len(remaining)) as report:
            for done, run in enumerate(remaining):
                report(done, done + 1)
                one = starts.select([run])
                quick = odeint.integrate(system, one, request, options) if may_be_quick else None
                part = quick or stepwise.integrate(system, one, request, options)
                if runs == 1:
                    segment = part
                else:
                    segment.put(remaining[done : done + 1], part)
        _explain_stuck(system, states, segment)
    return segment


def _oscillating(system: System, segment: Segment, outcome: int) -> np.ndarray:
    """The runs with this outcome whose steps resolve their fastest rate, which the power method finds."""
    if not (runs := np.flatnonzero(segment.outcome == outcome)).size:
        return runs
    states, growths = segment.last_state[runs], []
    rates, reach = rates_at(system, states), 1e-7 * (1 + np.abs(states).max(axis=1, keepdims=True))
    direction = np.cos(np.arange(states.shape[1]) ** 2)
    with np.errstate(all="ignore"):
        for _ in range(8):
            image = (rates_at(system, states + reach * direction) - rates) / reach
            growths.append(np.abs(image).max(axis=1))
            direction = np.nan_to_num(image / growths[-1][:, None])
        # An oscillation passes from positions to velocities and back, so an even number of rounds is averaged.
        phase = np.prod(growths[4:], axis=0) ** (1 / 4) * segment.last_t[runs] / segment.steps[runs]
    return runs[(phase > _LEAST_PHASE) & (phase < _MOST_PHASE)]


def begin(system: System, states: np.ndarray, w0: np.ndarray, horizon: float) -> Runs:
    """Some runs at their starts. A zero has no size, so how far it would go at its first speed serves."""
    # NumPy is slow to reduce many short rows.
    origins, units = np.ascontiguousarray(w0), np.abs(w0.T, order="C").max(axis=0)
    if not w0.all():
        nudged = states * (1 + 1e-9 * np.cos(np.arange(w0.shape[1]) ** 2))
        with np.errstate(all="ignore"):
            rates, others = np.split(rates_at(system, np.vstack([states, nudged])), 2)
            moves = 1e6 * (points_of(system, states + 1e-6 * min(horizon, 1.0) * rates) - w0)
            units = np.where(units, units, np.nan_to_num(np.abs(moves).max(axis=1), nan=1.0, posinf=1.0))
            units[units == 0] = 1.0
            # A speed that is what remains of larger terms has their rounding, and cannot set a scale.
            is_slow = (np.abs(moves) < 1e-3 * units[:, None]) & (np.abs(others - rates) < 1e-6 * np.abs(rates))
        origins = np.where((w0 == 0) & is_slow, moves, w0)
    return Runs(states, origins, units)


def points_of(system: System, states: np.ndarray) -> np.ndarray:
    count, d = states.shape
    return apply(system.view, system.layout(count // 64, d), d, states)


def rates_at(system: System, states: np.ndarray) -> np.ndarray:
    count, d = states.shape
    return apply(system.isolated_rate, system.moving_layout(count // 64, d), d, states)


def _explain_stuck(system: System, starts: np.ndarray, segment: Segment) -> None:
    """Give a status to the runs whose steps shrank to nothing."""
    if not len(stuck := (segment.outcome == STUCK).nonzero()[0]):
        return
    starts, states = starts[stuck], segment.last_state[stuck]
    with np.errstate(all="ignore"):
        size, first_size = (np.abs(points_of(system, part)).max(axis=1) for part in (states, starts))
        rates = rates_at(system, states)
        speed, first_speed = (np.abs(part).max(axis=1) for part in (rates, rates_at(system, starts)))
        nudge = 1e-5 * np.maximum(np.abs(states), np.abs(starts)).max(axis=1, initial=1e-10) / speed
        ahead = states + nudge[:, None] * rates
        at_edge = (np.isnan(points_of(system, ahead)) | np.isnan(rates_at(system, ahead))).any(axis=1)
        is_racing = ~(speed <= 1e4 * first_speed) | (speed == np.inf)
    causes = [
        (size > 1e6 * (1 + first_size), DIVERGED),
        (at_edge & (speed < np.inf), LEFT_DOMAIN),
        (is_racing & (size > 2 * first_size), DIVERGED),
        (is_racing & (not system.is_dual), SINGULAR),
    ]
    segment.outcome[stuck] = np.select([holds for holds, _ in causes], [status for _, status in causes], FAILED)
