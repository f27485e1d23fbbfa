"""Running a scheme."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import LAST_ONLY, SAVE_LESS, read_name, require_problem, save_interval, whole_number
from flowopt.dynamics.breakdown import warn_of_breakdown
from flowopt.dynamics.names import as_scheme
from flowopt.dynamics.noise import uniforms
from flowopt.dynamics.record import Polyline, Record
from flowopt.dynamics.sampling import read_sampling, read_streams
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.stepping.binding import Stepping
from flowopt.dynamics.stepping.driver import Job, Lanes, Stepper, drive
from flowopt.dynamics.stepping.frozen import FROZEN
from flowopt.dynamics.stepping.saturated import end_in_primal, redo_saturated
from flowopt.dynamics.steps import Schedule, plan_steps
from flowopt.dynamics.trajectory import Trajectory
from flowopt.dynamics.typed import columns_of, rows_of
from flowopt.kernels.team import SHORTEST_SHARED
from flowopt.memory import require_memory
from flowopt.model.points import Points
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.routines import FormulaRoutines
from flowopt.model.saturation import mirror_images, starts_on_a_face


def run(
    problem: Problem,
    scheme: Any,
    w0: Any,
    step: Any,
    *,
    steps: int | None = None,
    t: float | None = None,
    save: Any = "all",
    max_steps: int | None = None,
    batch_size: int | None = None,
    sampling: str = "uniform",
    seed: Any = None,
    repeats: int | None = None,
    name: str | None = None,
) -> Trajectory:
    """Run a scheme.

    Parameters
    ----------
    problem : Problem
    scheme : str or Scheme
        "mirror_descent", "natural_gradient", "mirror_prox", "proximal_point", "proximal_gradient", "dual_averaging",
        the name of one in `schemes`, or any `Scheme`.
    w0 : array-like (..., d)
        The start, or a batch of starts.
    step : float, array, str or Schedule
        An array is a batch, and broadcasts with the leading axes of `w0`. A formula in k = 1, 2, ... such as
        ``"0.5/sqrt(k)"`` is a schedule.
    steps, t
        The number of steps, or the time to reach: give one. To end at `t`, the last step is shortened.
    save : "all", "last" or int
        Which points to keep: with n, every n-th and the last.
    max_steps : int, optional
        The most steps that one run may take. Only a formula with `t` has a default, of a million.
    batch_size : int, optional
        For an objective with data: each step sees the mean loss of this many rows, and not of all.
    sampling : "uniform", "shuffle" or "one_pass"
        Rows are drawn with replacement; in a new random order in each epoch; or in their own order, each
        once. One pass needs neither `steps` nor `t`, and then leaves out rows that do not fill a last batch.
    seed : int or numpy.random.Generator, optional
        One seed gives the same samples and `noise()` to every scheme, start and step size. The default is fresh
        entropy.
    repeats : int, optional
        Adds a leading axis of this many runs with independent samples and noise.
    name : str, optional
        The run's label in pictures.

    Examples
    --------
    >>> run(Problem("w^2/2", "w^2/2"), "mirror_descent", 8, step=0.5, steps=3).w.ravel()
    array([8., 4., 2., 1.])
    """
    starts, name = require_problem(problem)._starts(w0), read_name(name)
    options: dict[str, Any] = {"steps": steps, "t": t, "save": save, "max_steps": max_steps}
    options |= {"batch_size": batch_size, "sampling": sampling, "seed": seed, "repeats": repeats}
    return warn_of_breakdown(run_quietly(problem, as_scheme(scheme), starts, step, **options)._named(name))


def mirror_descent(problem: Problem, w0: Any, step: Any, **options: Any) -> Trajectory:
    """Mirror descent: the flow with the gradient frozen for each step. The arguments are those of `run`."""
    return run(problem, "mirror_descent", w0, step, **options)


def natural_gradient(problem: Problem, w0: Any, step: Any, **options: Any) -> Trajectory:
    """Natural gradient descent: the flow with the gradient and the metric frozen. See `run`."""
    return run(problem, "natural_gradient", w0, step, **options)


def run_quietly(
    problem: Problem,
    scheme: Scheme,
    starts: Points,
    step: Any,
    *,
    steps: int | None = None,
    t: float | None = None,
    save: Any = "all",
    max_steps: int | None = None,
    batch_size: int | None = None,
    sampling: str = "uniform",
    seed: Any = None,
    repeats: int | None = None,
    needs_theta: bool = True,
) -> Trajectory:
    """`run` from checked starts, without the warning: for studies, to which a breakdown is a finding."""
    scheme._require_defined(problem)
    every = save_interval(save)
    is_noise_alone = scheme._rule.has_noise and batch_size is None
    samples = read_sampling(problem, batch_size, sampling, *((None, None) if is_noise_alone else (seed, repeats)))
    streams = read_streams(seed, repeats) if is_noise_alone else samples
    if samples and steps is None and t is None and not isinstance(step, Schedule):
        steps = samples.default_steps
    if isinstance(step, str) and every and steps is not None and max_steps is None:
        # Planning goes through all of a formula's steps.
        require_memory(3.0 * whole_number(steps, "steps", least=0) / every * starts.d, "The history", SAVE_LESS)
    plan = plan_steps(step, steps, t, max_steps, one_start=not starts.batch)
    try:
        batch = np.broadcast_shapes(starts.batch, plan.scale.shape)
    except ValueError:
        raise ValueError(
            f"The starts have the batch shape {starts.batch} and the steps {plan.scale.shape}, which do not "
            "broadcast. To run every step from every start, pass w0[:, None]."
        ) from None
    if samples:
        samples.require_rows_for(plan)
    batch = (streams.shape if streams else ()) + batch
    require_memory(math.prod(batch) * (4.0 * starts.d + 12), f"A batch of shape {batch}", "Run it in parts.")
    origin = np.full(batch, np.arange(len(starts.rows)).reshape(starts.batch)).ravel()
    geometry, recipe, theta0 = problem.geometry, scheme._recipe(problem), None
    if recipe.rule.is_dual:
        assert isinstance(geometry, Potential)
        theta0 = mirror_images(geometry, starts)
    elif starts_on_a_face(geometry, starts):
        recipe = recipe._replace(is_closed=True)

    def bind(lanes: Lanes, stepping: Stepping) -> Stepper:
        noise = partial(uniforms, streams, lanes, len(origin)) if streams else None
        return stepping.bind(lanes, samples.sample(lanes, len(origin)) if samples else None, noise)

    in_lanes = scheme._takes_lanes(problem, starts.d) and (geometry._routines.separable or not recipe.rule.takes_root)
    stepping, count = Stepping(problem, scheme, recipe), len(origin) if in_lanes or recipe.rule.is_euler else 1
    layout = samples.layout(problem, count, starts.d) if samples else problem._layout(count, starts.d)
    w0, rows = np.ascontiguousarray(starts.rows), rows_of(recipe.rule, starts.d)
    job = Job(
        scheme.name, partial(bind, stepping=stepping), layout, plan.flatten(batch), every, w0, theta0, origin, rows
    )
    may_saturate = isinstance(geometry, Potential) and theta0 is not None and geometry.kernels.may_saturate
    job.has_theta = needs_theta or may_saturate
    if not streams:
        # The sum for the average is a third of a long vector's traffic, so it waits until it is asked for.
        is_long = (
            len(origin) == 1
            and starts.d >= SHORTEST_SHARED
            and isinstance(problem.objective._routines, FormulaRoutines)
        )
        job.has_average = not is_long or theta0 is None or may_saturate
        job.pool = problem._pool, (scheme, recipe.is_closed, job.has_average)
    stepping.explain(record := drive(job))
    if may_saturate and isinstance(geometry, Potential):
        # An MD step is also the flow of a frozen gradient, which needs no theta.
        has_flow = recipe.rule.is_euler and not (rows or problem._space.has_inequalities or geometry.kernels.has_kinks)
        frozen = Stepping(problem, as_scheme("mirror_descent"), FROZEN)
        primal = replace(job, bind=partial(bind, stepping=frozen), theta0=None, pool=None)
        redo_saturated(problem, record, every, partial(drive, primal) if has_flow else None)
    elif recipe.rule.divides_by_metric:
        end_in_primal(problem, record, every)
    if samples:
        samples.check_ends(problem, record, job.plan)
    motion = Iterates(scheme.name, problem, plan.schedule, columns_of(recipe.rule, starts.d), every == 1, scheme)
    if not job.has_average:
        motion.again = partial(
            _average, stepping, replace(job, theta0=None, every=LAST_ONLY, has_average=True, pool=None)
        )
    return Trajectory(motion, record, batch)


def _average(stepping: Stepping, job: Job) -> np.ndarray:
    """That of a run in dual coordinates, which is taken again."""
    problem: Any = stepping.problem
    theta0 = mirror_images(problem.geometry, Points(job.w0, problem._coordinates, "w0"))
    stepping.explain(record := drive(replace(job, theta0=theta0)))
    return np.asarray(record.average)


@dataclass
class Iterates(Polyline):
    """The points of a scheme, of which some may not have been saved."""

    is_complete: bool
    # Pictures ask it for its limit. A saved run keeps only one that has its own.
    scheme: Scheme | None = None
    # What gives the average, if the record has none.
    again: Callable[[], np.ndarray] | None = None

    def average(self, record: Record) -> np.ndarray:
        return self.again() if self.again else super().average(record)

    def between(self, record: Record, times: np.ndarray) -> np.ndarray:
        if not self.is_complete:
            raise ValueError("Points between a scheme's steps need all of the steps. Run it with save='all'.")
        return super().between(record, times)
