"""The step sizes of a comparison: they halve from the largest stable one until the orders are clear."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from flowopt.dynamics.flow import states_of
from flowopt.dynamics.sampling import read_sampling
from flowopt.model.saturation import FAR_THETA
from flowopt.studies.comparison.findings import Findings
from flowopt.studies.comparison.measure import Experiment, Outcome
from flowopt.studies.comparison.reference import Accuracy, Reference

_FEWEST_EPOCHS = 400
_PROBED_STARTS = 64
# The steps halve at least the first number of times, and then until every order is settled.
_FEWEST_LEVELS, _MOST_LEVELS = 6, 16
# Limits on the steps times the coordinates of all runs at one level: to sharpen an order, and to find one at all.
_WORK_TO_SHARPEN, _WORK_TO_FIND = 2**21, 2**27
# Limits on the steps of a run, and on the work of any level that is not asked for.
_MOST_STEPS, _MOST_WORK = 2**26, 2**31


def halve_steps(
    experiment: Experiment, accuracy: Accuracy, references: list[Reference]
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
    step = min(_largest_step(reference, most) for reference in references)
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
        found = Findings(experiment, accuracy, np.array(sizes[first:]), outcomes[first:])
        unsettled = [fit for fit in found._fits.values() if not fit.is_settled]
        limits = [_WORK_TO_FIND if fit.order is None else _WORK_TO_SHARPEN for fit in unsettled]
        if is_last or work > max(limits, default=0):
            return found.step, outcomes[first:]


def _first_sound(outcomes: Sequence[dict[str, Outcome]]) -> int:
    """The first level at which every scheme ran from some start, or 0 if there is none."""
    sound = (all(np.isfinite(outcome.errors.error).any() for outcome in level.values()) for level in outcomes)
    return next((level for level, is_sound in enumerate(sound) if is_sound), 0)


def _largest_step(reference: Reference, most_steps: int) -> float:
    """A whole fraction of the horizon that is stable: at most 1 over the field's fastest rate on the flow."""
    experiment, flow, system = reference.experiment, reference.flow, reference.experiment.system
    paths = states_of(flow)[flow.ok]
    if system.has_clock:  # A rate like 3/t limits no step.
        paths = paths[:, paths[0, :, -1] >= experiment.t / 20]
    states = paths[:: -(-len(paths) // _PROBED_STARTS)].reshape(-1, paths.shape[-1])
    size = np.abs(paths).max(where=abs(paths) < FAR_THETA, initial=0)
    reach = 1e-6 * np.ptp(paths, axis=1).max() + 1e-12 * size or 1e-6
    growth = system.fastest_rates(states, reach, 4)
    # Across a face the field jumps, which says nothing about stability.
    most = 1e-3 * np.abs(system.rates_at(states)).max() / reach if system.has_faces(states.shape[1]) else np.inf
    growth = growth[growth < most]
    steps = min(max(4, experiment.t * growth.max(initial=0)), max(most_steps // 8, 1))
    return experiment.t / 2 ** math.ceil(math.log2(steps))
