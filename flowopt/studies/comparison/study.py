"""The result of a comparison."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from flowopt.dynamics.scheme import by_reference
from flowopt.studies.comparison.findings import Findings
from flowopt.studies.comparison.measure import Errors
from flowopt.studies.comparison.order import local_slopes
from flowopt.studies.comparison.predicted import predicted_errors, predicted_spread
from flowopt.studies.comparison.summary import summarize

if TYPE_CHECKING:
    import pandas as pd


class Study(Findings):
    """The errors of some schemes against the flow. Print it for a summary; index a batch for one start.

    Members other than `step` are dictionaries by scheme name. Their arrays have shape (..., steps), where
    `...` is the batch of starts. Orders describe the whole batch, by the root mean square of its errors.

    Attributes
    ----------
    step : (steps,)
    error : arrays
        The distance to the flow, NaN where the run broke down. If stochastic, the root mean square.
    status : arrays of str
    order : floats
        The slope of the error against the step in the asymptotic range, or None if none was seen.
    exact : bools
        Whether the error is only rounding, in each coordinate.
    converges : bools
        False where the error levels off, as for a scheme that follows another flow. None where the
        reference cannot resolve the errors, so that there is no verdict.
    resolution : (..., steps)
        How far off any error may be, through the reference's own error and rounding.
    standard_error, order_standard_error
        If stochastic: the standard errors of `error` and of `order`.
    mean_error, mean_standard_error, mean_order, mean_order_standard_error
        If stochastic: the same four for the mean of the repeats.
    spread : arrays
        If stochastic: the root-mean-square distance of the repeats from their mean.
    """

    @cached_property
    def predicted(self) -> dict[str, np.ndarray]:
        """The errors that the modified equations predict, without any run of the schemes. NaN if none does."""
        errors = predicted_errors(self._experiment, self.step)
        return {name: error.reshape(*self.batch, -1) for name, error in errors.items()}

    @cached_property
    def predicted_spread(self) -> dict[str, np.ndarray]:
        """If stochastic: the `spread` that the covariance equation predicts. NaN where it does not apply."""
        spreads = predicted_spread(self._experiment, self.step)
        return {name: spread.reshape(*self.batch, -1) for name, spread in spreads.items()}

    def table(self) -> pd.DataFrame:
        """A row for each scheme, step and start. `seconds` is the time of the whole batch."""
        import pandas as pd

        columns = {"error": self.error, "slope": {n: local_slopes(self.step, e) for n, e in self.error.items()}}
        if self._is_stochastic:
            names = ("standard_error", "mean_error", "mean_standard_error", "spread", "predicted_spread")
            columns |= {name: getattr(self, name) for name in names}
        columns |= {"status": self.status, **self._costs()}
        shape = (*self.batch, len(self.step))
        starts = {"start": np.arange(np.prod(self.batch)).repeat(len(self.step))} if self.batch else {}
        frames = (
            {"scheme": name, **starts, "step": np.broadcast_to(self.step, shape).ravel()}
            | {column: np.broadcast_to(arrays[name], shape).ravel() for column, arrays in columns.items()}
            for name in self.error
        )
        return pd.concat(map(pd.DataFrame, frames), ignore_index=True)

    def plot(self, against: str = "step", *, predicted: bool = True, ax: Any = None) -> Any:
        """Draw the errors against "step", "time", "gradients" or "seconds", and return the axes.

        Against the step, the picture has the fitted slopes and, unless switched off, the predicted errors.
        """
        from flowopt.plot import study as draw
        from flowopt.plot import style

        label, errors = self._experiment.norm.label, self._pooled(self.error)
        flows = [flow for flow, _ in by_reference(self._experiment.schemes, self._experiment.dynamics)]
        label = label.replace("the flow", style.flow_name(flows))
        if against == "time":
            return draw.against_time(*self._errors_in_time(), label, ax)
        label = f"{'largest' if self._experiment.at == 'sup' else 'final'} {'RMS ' * self._is_stochastic}{label}"
        if against in (costs := self._costs()):
            return draw.against_cost(costs[against], errors, against, label, ax)
        if against != "step":
            raise ValueError(f"against must be 'step', 'time', 'gradients' or 'seconds', not {against!r}.")
        curves = []
        for name, error in errors.items():
            expected = self._pooled(self.predicted)[name] if predicted else None
            noise = self._pooled(self.standard_error)[name] if self._is_stochastic else None
            curves.append(draw.Curve(name, error, noise, self.order[name], self.exact[name], expected))
            if self._is_stochastic:
                mean, noise = (self._pooled(member)[name] for member in (self.mean_error, self.mean_standard_error))
                curves.append(draw.Curve(name, mean, noise, self.mean_order[name], is_mean=True))
        return draw.against_step(self.step, curves, label, ax)

    def __getitem__(self, index: Any) -> Study:
        if not self.batch:
            raise TypeError("This study has one start, not a batch. For a scheme's errors, use .error[name].")
        rows = np.arange(len(self._experiment.starts.rows)).reshape(self.batch)[index]
        if not (chosen := rows.ravel()).size:
            raise IndexError("This index selects no start, and a study needs at least one.")
        outcomes = [
            {
                name: replace(
                    outcome,
                    errors=Errors(*np.array(outcome.errors)[:, chosen]),
                    status=outcome.status[chosen],
                    is_exact=np.broadcast_to(outcome.is_exact | self.exact[name], outcome.status.shape)[chosen],
                )
                for name, outcome in level.items()
            }
            for level in self._outcomes
        ]
        experiment = replace(self._experiment, starts=self._experiment.subset(rows))
        return Study(experiment, self._accuracy.select(chosen), self.step, outcomes)

    def __repr__(self) -> str:
        return summarize(self)

    def _costs(self) -> dict[str, dict[str, np.ndarray]]:
        return {
            cost: {name: np.array([getattr(level[name], cost) for level in self._outcomes]) for name in self.error}
            for cost in ("gradients", "seconds")
        }

    def _errors_in_time(self) -> tuple[float, np.ndarray, dict[str, np.ndarray]]:
        """At the largest step at which the most runs finished: the step, the times, and the pooled errors."""
        finished = sum(np.isfinite(error).reshape(-1, len(self.step)).sum(axis=0) for error in self.error.values())
        step = float(self.step[finished == np.max(finished)].max())
        parts: dict[str, list[np.ndarray]] = {name: [] for name in self.error}
        for _, _, run, errors, _ in self._experiment.curves([step], "sup"):
            if run.t.max() == self.t:
                times = run.t.reshape(-1, run.t.shape[-1])[0]
                parts[run.name].append(errors.error)
        squares = {name: np.ma.masked_invalid(np.concatenate(part)) ** 2 for name, part in parts.items()}
        return (step, times, {name: np.sqrt(square.mean(axis=0).filled(np.nan)) for name, square in squares.items()})
