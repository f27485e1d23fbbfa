"""How closely schemes follow the flow, over step sizes that suit the problem."""

from __future__ import annotations

from collections import Counter
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import positive_number, require_problem, whole_number
from flowopt.dynamics.breakdown import warn_of_breakdown
from flowopt.dynamics.classical import RungeKutta
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.names import as_schemes
from flowopt.dynamics.sampling import shared_seed
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.steepest import SteepestDescent
from flowopt.dynamics.typed import qualifiers
from flowopt.model.points import as_floats
from flowopt.model.problem import Problem
from flowopt.studies.comparison.halving import halve_steps
from flowopt.studies.comparison.measure import Experiment
from flowopt.studies.comparison.norms import read_norm
from flowopt.studies.comparison.order import is_resolved
from flowopt.studies.comparison.reference import Accuracy, Reference
from flowopt.studies.comparison.study import Study

_DEFAULT_REPEATS, _MOST_GIVEN_STEPS = 1000, 10**9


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
        Those that share a name are told apart by their parameters, as in "heavy_ball (beta = 0.1)".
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

    references = [*map(_reference, experiment.parts)]
    experiment = replace(experiment, rtol=max(reference.experiment.rtol for reference in references))
    accuracy = Accuracy(*np.max([reference.accuracy() for reference in references], axis=0))
    if given is None:
        given, outcomes = halve_steps(experiment, accuracy, references)
    else:
        outcomes = experiment.measure(given.tolist())
    for reference, scheme in ((each, scheme) for each in references for scheme in each.experiment.schemes):
        # Only an error that is too small to measure can be rounding, and the largest step shows the most.
        errors = np.array([level[scheme.name].errors.error for level in outcomes])
        is_small = ~is_resolved(errors, accuracy.floor(horizon / given).T).any(axis=0)
        if (levels := np.flatnonzero(np.isfinite(errors[:, is_small]).any(axis=1))).size:
            is_exact = is_small & reference.is_exact(scheme, given[levels].max())
            for level in outcomes:
                level[scheme.name].is_exact = is_exact
    return Study(experiment, accuracy, given, outcomes)


def _reference(experiment: Experiment) -> Reference:
    flow = (reference := Reference(experiment)).flow
    if not np.any(flow.ok):
        raise ValueError(
            f"The flow itself ends at t = {np.max(flow.stopped_at):.6g} (status {np.ravel(flow.status)[0].item()!r}), "
            "so there is nothing to compare with beyond that. Take a shorter time."
        )
    warn_of_breakdown(flow)
    return reference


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
    schemes = [*map(copy, as_schemes(given))]
    for scheme, end in zip(schemes, qualifiers([(scheme.name, scheme) for scheme in schemes]), strict=True):
        # The other kinds are pickled by their names alone.
        scheme.name += end * (type(scheme) in (Scheme, RungeKutta, SteepestDescent))
    for name, count in Counter(scheme.name for scheme in schemes).items():
        if count > 1:
            raise ValueError(f"{count} schemes are called {name!r}. Leave out repeats, or tell them apart with name=.")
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
