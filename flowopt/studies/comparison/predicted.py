"""The errors that theory predicts for a comparison, in its norm and at its times."""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.analysis.prediction import NoPrediction, leading_error
from flowopt.dynamics.analysis.spread import MAX_COVARIANCE_DIMENSION, predicted_covariance
from flowopt.studies.comparison.measure import Experiment

_TIMES = 257


def predicted_errors(experiment: Experiment, step: np.ndarray) -> dict[str, np.ndarray]:
    """For each scheme, an array (starts, steps): NaN where there is no prediction."""
    times, flow = _survey(experiment)
    variance = _variance(experiment, times, flow)[..., None] * step if experiment.sampling else 0.0
    errors = {}
    for scheme in experiment.schemes:
        try:
            power, offset = leading_error(experiment.problem, scheme, experiment.starts.rows, times)
        except NoPrediction:
            errors[scheme.name] = np.full((len(flow), len(step)), np.nan)
        else:
            bias = experiment.norm.size(flow, offset)[..., None] * step**power
            errors[scheme.name] = np.hypot(bias, np.sqrt(variance)).max(axis=1)
    return errors


def predicted_spread(experiment: Experiment, step: np.ndarray) -> np.ndarray:
    """An array (starts, steps), which is the same for every scheme."""
    if not experiment.sampling:
        raise AttributeError("Only a stochastic study has a spread. Give compare a batch_size.")
    return np.sqrt(_variance(experiment, *_survey(experiment)).max(axis=1)[:, None] * step)


def _survey(experiment: Experiment) -> tuple[np.ndarray, np.ndarray]:
    """Times that find the largest error, be it in a fast transient or later, and the flow at them."""
    count = _TIMES if experiment.starts.rows.size < 10_000 else _TIMES // 4
    times = experiment.t * np.union1d(np.linspace(0, 1, count), np.geomspace(1e-8, 1, count))
    times = times[-1:] if experiment.at == "final" else times
    return times, experiment.reference(experiment.subset(slice(None)), times).w


def _variance(experiment: Experiment, times: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """The mean squared distance of the iterates from their mean, over the step, of shape (starts, times)."""
    problem, sampling, norm = experiment.problem, experiment.sampling, experiment.norm
    variance = np.full(flow.shape[:2], np.nan)
    if sampling["sampling"] != "uniform" or problem.space.has_inequalities or not norm.is_quadratic:
        return variance
    if flow.shape[2] <= MAX_COVARIANCE_DIMENSION:
        for run in np.flatnonzero(np.isfinite(flow).all(axis=(1, 2))):
            covariance = predicted_covariance(problem, experiment.starts.rows[run], times, sampling["batch_size"])
            weights, axes = np.linalg.eigh(covariance)
            squares = norm.size(flow[run][:, None], axes.transpose(0, 2, 1)) ** 2
            variance[run] = (np.maximum(weights, 0) * squares).sum(axis=1)
    return variance
