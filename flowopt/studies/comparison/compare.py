"""How closely schemes follow the flow, over step sizes that suit the problem."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import positive_number, require_problem, whole_number
from flowopt.dynamics.breakdown import warn_of_breakdown
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.flow import states_of
from flowopt.dynamics.integrators.integrate import rates_at
from flowopt.dynamics.names import as_schemes
from flowopt.dynamics.sampling import read_sampling, shared_seed
from flowopt.dynamics.scheme import Scheme
from flowopt.model.points import as_floats
from flowopt.model.problem import Problem
from flowopt.model.saturation import FAR_THETA
from flowopt.studies.comparison.findings import Accuracy
from flowopt.studies.comparison.measure import Experiment, Outcome
from flowopt.studies.comparison.norms import read_norm
from flowopt.studies.comparison.order import is_resolved
from flowopt.studies.comparison.study import Study
from flowopt.studies.comparison.survey import Survey

_DEFAULT_REPEATS, _FEWEST_EPOCHS = 1000, 400
_SURVEYED_STARTS = 64
# The steps halve at least the first number of times, and then until every order is settled.
_FEWEST_LEVELS, _MOST_LEVELS = 6, 16
# Limits on the steps times the coordinates of all runs at one level: to sharpen an order, and to find one at all.
_WORK_TO_SHARPEN, _WORK_TO_FIND = 2**21, 2**27
# Limits on the steps of a run, and on the work of any level that is not asked for.
_MOST_STEPS, _MOST_GIVEN_STEPS, _MOST_WORK = 2**26, 10**9, 2**31


def compare(
    problem: Problem,
    w0: Any,
    t: float,
    *,
    step: Any = None,
    schemes: Any = ("mirror_descent", "natural_gradient"),
    dynamics: Dynamics | None = None,
    norm: Any = 2,
    at: str = "sup",
    batch_size: int | None = None,
    sampling: str = "uniform",
    repeats: int | None = None,
    seed: Any = None,
) -> Study:
    """Measure how far some schemes are from their flows, and the order at which they approach them.

    Parameters
    ----------
    problem : Problem
    w0 : array-like (..., d)
        The start, or a batch of starts.
    t : float
        The horizon.
    step : sequence of floats, optional
        By default, steps halve from the largest stable one until the orders are clear.
    schemes : sequence of names or scheme objects
    dynamics : Dynamics, optional
        The flow that all of them are measured against. By default that is a typed scheme's own limit, and for the
        others the gradient flow.
    norm : p >= 1, inf, "bregman" or "objective"
        "bregman" is the root of 2 D(flow, iterate), and "objective" is the difference of the values.
    at : "sup" or "final"
        The largest error over the iterates' times, or the error at `t`.
    batch_size, sampling, repeats, seed
        As for `run`. With `batch_size`, errors are root mean squares over the repeats, 1,000 by default.

    Examples
    --------
    >>> compare(Problem("w*log(w)", "w"), 1.0, t=2).exact
    {'mirror_descent': True, 'natural_gradient': False}
    """
    starts = deepcopy(require_problem(problem)._starts(w0))  # a study goes back to them on demand
    problem._space.require_flow()
    horizon = positive_number(t, "t")
    if at not in ("sup", "final"):
        raise ValueError(f"at must be 'sup' or 'final', not {at!r}.")
    if not len(starts.rows):
        raise ValueError("w0 is an empty batch. Give at least one start.")
    given = None if step is None else _steps(step, horizon)
    chosen, distance = _schemes(schemes), read_norm(norm, problem)
    for scheme in chosen:
        scheme._require_deterministic("compare")
    keywords = _sampling(batch_size, sampling, repeats, seed)
    experiment = Experiment(problem, starts, horizon, chosen, distance, at, keywords, dynamics=dynamics)
    for scheme in experiment.schemes:
        # This checks the other arguments, and keeps compilation out of the seconds.
        experiment.run(scheme, starts, 1.0, steps=0)

    surveys = [*map(_survey, experiment.parts)]
    experiment = replace(experiment, rtol=max(survey.experiment.rtol for survey in surveys))
    accuracy = Accuracy(*np.max([survey.accuracy() for survey in surveys], axis=0))
    if given is None:
        given, outcomes = _descend(experiment, accuracy, surveys)
    else:
        outcomes = experiment.measure(given.tolist())
    for survey, scheme in ((each, scheme) for each in surveys for scheme in each.experiment.schemes):
        # Only an error that is too small to measure can be rounding, and the largest step shows the most.
        errors = np.array([level[scheme.name].errors.error for level in outcomes])
        is_small = ~is_resolved(errors, accuracy.floor(horizon / given).T).any(axis=0)
        if (levels := np.flatnonzero(np.isfinite(errors[:, is_small]).any(axis=1))).size:
            is_exact = is_small & survey.is_exact(scheme, given[levels].max())
            for level in outcomes:
                level[scheme.name].is_exact = is_exact
    return Study(experiment, accuracy, given, outcomes)


def _survey(experiment: Experiment) -> Survey:
    flow = (survey := Survey(experiment)).flow
    if not np.any(flow.ok):
        raise ValueError(
            f"The flow itself ends at t = {np.max(flow.stopped_at):.6g} (status {np.ravel(flow.status)[0].item()!r}), "
            "so there is nothing to compare with beyond that. Take a shorter time."
        )
    warn_of_breakdown(flow)
    return survey


def _steps(given: Any, t: float) -> np.ndarray:
    sizes = np.array(as_floats(given, "step"), ndmin=1)
    if sizes.ndim > 1 or not sizes.size or not np.all((sizes > 0) & (sizes < np.inf)):
        raise ValueError(f"step must be a list of positive, finite step sizes, not {given!r}.")
    if len(np.unique(np.minimum(sizes, t))) < len(sizes):
        raise ValueError(f"The step sizes must all differ, and any beyond t = {t:g} are the same as t.")
    if sizes.min() * _MOST_GIVEN_STEPS < t:
        raise ValueError(
            f"The step {sizes.min():g} is too small: a study takes at most {_MOST_GIVEN_STEPS:,} steps to reach "
            f"t = {t:g}. Take larger steps or a shorter time."
        )
    return sizes


def _schemes(given: Any) -> list[Scheme]:
    schemes = as_schemes(given)
    for name, count in Counter(scheme.name for scheme in schemes).items():
        if count > 1:
            raise ValueError(f"{count} schemes are called {name!r}. Tell them apart with name=.")
    return schemes


def _sampling(batch_size: Any, sampling: str, repeats: Any, seed: Any) -> dict[str, Any]:
    if batch_size is None:
        if (sampling, repeats, seed) != ("uniform", None, None):
            raise ValueError("sampling, repeats and seed belong to stochastic runs. Give batch_size too.")
        return {}
    return {
        "batch_size": batch_size,
        "sampling": sampling,
        "repeats": _DEFAULT_REPEATS if repeats is None else whole_number(repeats, "repeats", least=2),
        "seed": shared_seed(seed),
    }


def _largest_step(survey: Survey, most_steps: int) -> float:
    """A whole fraction of the horizon that is stable: at most 1 over the field's fastest rate on the flow."""
    experiment, flow, system = survey.experiment, survey.flow, survey.experiment.system
    paths = states_of(flow)[flow.ok]
    if system.has_clock:  # A rate like 3/t limits no step.
        paths = paths[:, paths[0, :, -1] >= experiment.t / 20]
    states = paths[:: -(-len(paths) // _SURVEYED_STARTS)].reshape(-1, paths.shape[-1])
    size = np.abs(paths).max(where=abs(paths) < FAR_THETA, initial=0)
    reach = 1e-6 * np.ptp(paths, axis=1).max() + 1e-12 * size or 1e-6
    rates, direction = rates_at(system, states), np.random.default_rng(0).normal(size=states.shape)
    with np.errstate(all="ignore"):
        for _ in range(4):  # Power iteration, on differences.
            direction /= np.linalg.norm(direction, axis=1, keepdims=True)
            direction = (rates_at(system, states + reach * direction) - rates) / reach
        growth = np.linalg.norm(direction, axis=1)
    # Across a face the field jumps, which says nothing about stability.
    growth = growth[growth < (1e-3 * np.abs(rates).max() / reach if system.has_faces(states.shape[1]) else np.inf)]
    steps = min(max(4, experiment.t * growth.max(initial=0)), max(most_steps // 8, 1))
    return experiment.t / 2 ** math.ceil(math.log2(steps))


def _descend(
    experiment: Experiment, accuracy: Accuracy, surveys: list[Survey]
) -> tuple[np.ndarray, list[dict[str, Outcome]]]:
    """Halve the step until each scheme's order is clear, or finer runs would be too long."""
    sizes: list[float] = []
    outcomes: list[dict[str, Outcome]] = []
    width = experiment.starts.rows.size * experiment.repeats
    most = min(max(_MOST_WORK // width, 2**12), _MOST_STEPS)
    least = 0.0
    if experiment.sampling and (samples := read_sampling(experiment.problem, **experiment.sampling)):
        most = min(most, samples.default_steps or most)
        # Shuffling shows its order only over many epochs.
        least = _FEWEST_EPOCHS * samples.data.count / samples.batch_size * (samples.rule == "shuffle")
    most = 2 ** int(math.log2(most))
    step = min(_largest_step(survey, most) for survey in surveys)
    while True:
        new = [step / 2**k for k in range(1 if sizes else _FEWEST_LEVELS) if experiment.t / step * 2**k <= most]
        sizes += new
        outcomes += experiment.measure(new)
        step, first = sizes[-1] / 2, _first_sound(outcomes)
        is_last = experiment.t / step > most or len(sizes) >= _MOST_LEVELS
        work = experiment.t / step * width
        # Noise hides the bend in the errors, so stochastic studies go further if they can afford to.
        fewest = _FEWEST_LEVELS + 3 * (bool(experiment.sampling) and work < _WORK_TO_FIND)
        is_early = len(sizes) - first < fewest and len(sizes) < 2 * _FEWEST_LEVELS
        if (is_early or (experiment.t / step < least and work < _WORK_TO_FIND)) and not is_last:
            continue
        study = Study(experiment, accuracy, np.array(sizes[first:]), outcomes[first:])
        unsettled = [fit for fit in study._fits.values() if not fit.is_settled]
        limits = [_WORK_TO_FIND if fit.order is None else _WORK_TO_SHARPEN for fit in unsettled]
        if is_last or work > max(limits, default=0):
            return study.step, outcomes[first:]


def _first_sound(outcomes: Sequence[dict[str, Outcome]]) -> int:
    """The first level at which every scheme ran from some start, or 0 if there is none."""
    sound = (all(np.isfinite(outcome.errors.error).any() for outcome in level.values()) for level in outcomes)
    return next((level for level, is_sound in enumerate(sound) if is_sound), 0)
