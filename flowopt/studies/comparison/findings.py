"""The errors of a comparison and their orders. `Study` adds the ways to show them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowopt.stored import Stored
from flowopt.studies.comparison.measure import Errors, Experiment, Outcome
from flowopt.studies.comparison.order import Fit, fit_order
from flowopt.studies.comparison.reference import Accuracy


class Findings(Stored):
    """The members are those that `Study` documents. `outcomes` has each scheme's, for each step size."""

    def __init__(
        self,
        experiment: Experiment,
        accuracy: Accuracy,
        step: np.ndarray,
        outcomes: Sequence[dict[str, Outcome]],
        fits: dict[str, Fit] | None = None,
        mean_fits: dict[str, Fit] | None = None,
    ) -> None:
        self._experiment, self._accuracy, self._outcomes = experiment, accuracy, outcomes
        self.problem, self.t, self.batch = experiment.problem, experiment.t, experiment.starts.batch
        self._is_stochastic = bool(experiment.sampling)
        self.step = step
        self.error, self.standard_error, self.mean_error, self.spread = (
            self._gather(lambda outcome, k=k: outcome.errors[k]) for k in range(len(Errors._fields))
        )
        self.status = self._gather(lambda outcome: outcome.status)
        self._fits = fits or self._fit(self.error, self.standard_error)
        self.order = {name: fit.order for name, fit in self._fits.items()}
        self.exact = {name: fit.exact for name, fit in self._fits.items()}
        self.converges = {name: fit.converges for name, fit in self._fits.items()}
        if not self._is_stochastic:
            del self.standard_error, self.mean_error, self.spread
            return
        self.order_standard_error = {name: fit.standard_error for name, fit in self._fits.items()}
        self.mean_standard_error = {name: s / np.sqrt(experiment.repeats) for name, s in self.spread.items()}
        self._mean_fits = mean_fits or self._fit(self.mean_error, self.mean_standard_error)
        self.mean_order = {name: fit.order for name, fit in self._mean_fits.items()}
        self.mean_order_standard_error = {name: fit.standard_error for name, fit in self._mean_fits.items()}

    @property
    def resolution(self) -> np.ndarray:
        floor = self._accuracy.floor(self.t / self.step)
        return np.where(np.isnan(floor), np.inf, floor).reshape(*self.batch, -1)

    def _pooled(self, measure: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One of the members, as its root mean square (steps,) over the starts that count for the order."""
        pooled = {}
        for name, array in measure.items():
            # The starts that ran at the smallest step. A step at which one of them broke down gets NaN.
            ran = np.isfinite(self.error[name][..., self.step.argmin()]).ravel()
            rows = array.reshape(-1, len(self.step))[ran if ran.any() else slice(None)]
            pooled[name] = np.hypot.reduce(rows, axis=0) / np.sqrt(len(rows))
        return pooled

    def _gather(self, get: Any) -> dict[str, np.ndarray]:
        return {
            name: np.stack([get(level[name]) for level in self._outcomes], axis=-1).reshape(*self.batch, -1)
            for name in self._outcomes[0]
        }

    def _fit(self, errors: dict[str, np.ndarray], noises: dict[str, np.ndarray]) -> dict[str, Fit]:
        motion = self._accuracy.motion.repeat(len(self.step))
        floors, motions = (self._pooled(dict.fromkeys(errors, part)) for part in (self.resolution, motion))
        fits, noises = {}, self._pooled(noises)
        for name, error in self._pooled(errors).items():
            fits[name] = fit_order(self.step, error, floors[name], noises[name], motions[name][0])
            ran = np.isfinite(self.error[name]).any(axis=-1).ravel()
            if ran.any() and np.all(self._outcomes[0][name].is_exact | ~ran):
                fits[name] = Fit(exact=True, converges=True, is_settled=True)
        return fits
