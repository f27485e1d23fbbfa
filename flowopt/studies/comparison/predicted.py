"""The errors that theory predicts for a comparison, in its norm and at its times."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from flowopt.dynamics.analysis.prediction import NoPrediction, leading_error
from flowopt.dynamics.analysis.shift import transient_steps
from flowopt.dynamics.analysis.spread import MAX_COVARIANCE_DIMENSION, predicted_covariance
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.system import GradientFlow
from flowopt.studies.comparison.measure import Experiment

_TIMES = 257


def predicted_errors(experiment: Experiment, step: np.ndarray) -> dict[str, np.ndarray]:
    """For each scheme, an array (starts, steps): NaN where there is no prediction."""
    errors = {scheme.name: np.full((len(experiment.starts.rows), len(step)), np.nan) for scheme in experiment.schemes}
    for part in experiment.parts:
        times, flow = _sampled_flow(part)
        variance = _variance(part, times, flow)[..., None] * step if part.sampling else 0.0
        for scheme in part.schemes:
            with suppress(NoPrediction):
                power, offset = leading_error(part.problem, scheme, part.starts.rows, times, float(step.min()))
                sizes = part.norm.size(flow, offset)
                sizes[:, 0] = np.maximum(sizes[:, 0], _transient(part, scheme, power, float(step.min())))
                bias = sizes[..., None] * step**power
                is_own = _is_own_limit(part, scheme, times, flow)
                errors[scheme.name][is_own] = np.hypot(bias, np.sqrt(variance)).max(axis=1)[is_own]
    return errors


def predicted_spread(experiment: Experiment, step: np.ndarray) -> dict[str, np.ndarray]:
    """For each scheme, an array (starts, steps)."""
    if not experiment.sampling:
        raise AttributeError("Only a stochastic study has a spread. Give compare a batch_size.")
    spreads: dict[str, np.ndarray] = {}
    for part in replace(experiment, dynamics=None).parts:
        spread = np.sqrt(_variance(part, *_sampled_flow(part)).max(axis=1)[:, None] * step)
        spreads |= dict.fromkeys([scheme.name for scheme in part.schemes], spread)
    return {scheme.name: spreads[scheme.name] for scheme in experiment.schemes}


def _transient(experiment: Experiment, scheme: Scheme, power: int, step: float) -> np.ndarray | float:
    """For each start, the coefficient of the largest error while memory fades, which no modified equation shows."""
    if experiment.at == "final" or scheme._tableau is not None or not (count := transient_steps(scheme, power)):
        return 0.0
    step = min(step, 0.01 * experiment.t / count)
    (outcomes,) = replace(experiment, t=count * step, schemes=[scheme], sampling={}).measure([step])
    return np.asarray(outcomes[scheme.name].errors.error / step**power)


def _is_own_limit(experiment: Experiment, scheme: Scheme, times: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """For each start, whether the reference is the flow that the scheme follows, however it was written."""
    if experiment.dynamics is None:
        return np.ones(len(flow), bool)
    own = replace(experiment, schemes=[scheme], dynamics=None).reference(experiment.subset(slice(None)), times).w
    return np.asarray(np.abs(own - flow).max(axis=(1, 2)) <= 1e4 * experiment.rtol * np.abs(flow).max(axis=(1, 2)))


def _sampled_flow(experiment: Experiment) -> tuple[np.ndarray, np.ndarray]:
    """Times that find the largest error, be it in a fast transient or later, and the flow at them."""
    count = _TIMES if experiment.starts.rows.size < 10_000 else _TIMES // 4
    times = experiment.t * np.union1d(np.linspace(0, 1, count), np.geomspace(1e-8, 1, count))
    times = times[-1:] if experiment.at == "final" else times
    return times, experiment.reference(experiment.subset(slice(None)), times).w


def _variance(experiment: Experiment, times: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """The mean squared distance of the iterates from their mean, over the step, of shape (starts, times)."""
    problem, sampling, norm = experiment.problem, experiment.sampling, experiment.norm
    variance = np.full(flow.shape[:2], np.nan)
    if sampling["sampling"] != "uniform" or problem._space.has_inequalities or not norm.is_quadratic:
        return variance
    if isinstance(experiment.system, GradientFlow) and flow.shape[2] <= MAX_COVARIANCE_DIMENSION:
        for run in np.flatnonzero(np.isfinite(flow).all(axis=(1, 2))):
            covariance = predicted_covariance(problem, experiment.starts.rows[run], times, sampling["batch_size"])
            weights, axes = np.linalg.eigh(covariance)
            squares = norm.size(flow[run][:, None], axes.transpose(0, 2, 1)) ** 2
            variance[run] = (np.maximum(weights, 0) * squares).sum(axis=1)
    return variance
