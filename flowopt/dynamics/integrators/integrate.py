"""Which integrator takes which runs."""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.integrators import compiled, odeint, stepwise
from flowopt.dynamics.integrators.diagnosis import explain_stuck, oscillating_runs, rushing_runs
from flowopt.dynamics.integrators.segment import STIFF, STUCK, Options, Request, Runs, Segment
from flowopt.dynamics.status import FAILED, MAX_STEPS
from flowopt.dynamics.system import System
from flowopt.progress import progress

# SciPy's stiff solvers factor a dense Jacobian. Past the first size they are a last resort, past the second none.
_LARGEST_FOR_SCIPY, _LARGEST_STIFF = 200, 4000
# How many explicit steps are better than starting again in SciPy: fewer if each of them is kept, unless the
# run may be circling, which takes many steps of any method.
_PATIENCE, _PATIENCE_IF_KEPT = 50_000, 1000
# Events grow in number with the coordinates. Each takes a few steps, and starts one of SciPy's solvers afresh.
_STEPS_FOR_FACES, _LARGEST_WITH_FACES = 30, 8


def integrate(system: System, starts: Runs, request: Request, options: Options) -> Segment:
    """Integrate some runs over a finite, positive time.

    A run can rush so fast that its steps no longer change t, as when it has crept up to a far well. It then goes on
    with its clock at zero. If it never slows down, its first status stands.
    """
    segment = last = _integrate(system, starts, request, options)
    runs, clock = np.arange(len(segment.outcome)), segment.last_t
    while (rushing := rushing_runs(system, starts.origins[runs], last)).size:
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
        if not system.descends and (brisk := oscillating_runs(system, segment, STIFF)).size:
            # These take many steps of any method.
            explicit = options._replace(method="compiled")
            segment.put(brisk, compiled.integrate(system, starts.select(brisk), request, explicit, compiled.ENDLESS))
            stopped = brisk[segment.outcome[brisk] == MAX_STEPS]
            segment.outcome[np.setdiff1d(stopped, oscillating_runs(system, segment, MAX_STEPS))] = STIFF
        explain_stuck(system, states, segment)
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
                part = quick or stepwise.integrate(system, one, request, options, may_switch=isinstance(method, str))
                if runs == 1:
                    segment = part
                else:
                    segment.put(remaining[done : done + 1], part)
        explain_stuck(system, states, segment)
    return segment
