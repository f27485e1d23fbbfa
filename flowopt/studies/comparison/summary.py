"""A study in a few plain lines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from flowopt.dynamics.scheme import by_reference
from flowopt.model.typeset import short
from flowopt.studies.comparison.findings import Findings
from flowopt.studies.comparison.order import Fit, is_resolved

# Errors within this factor are called the same.
_SAME = 1.02
# A flow with longer equations goes by its name.
_LONGEST_SHOWN = 80


def summarize(study: Findings) -> str:
    count, starts = len(study.step), f" from {np.prod(study.batch):,} starts" if study.batch else ""
    sizes = f"{count} step sizes from {study.step.max():.3g} to {study.step.min():.3g}"
    sizes = sizes if count > 1 else f"the step {study.step[0]:.3g}"
    scope = f" in {study.problem._coordinates} up to t = {study.t:g}{starts}, at {sizes}:"
    given, lines = study._experiment.dynamics, []
    groups = by_reference(study._experiment.schemes, given)
    for flow, schemes in groups:
        title = "the flow" if len(groups) == 1 else "the gradient flow"
        if flow is not None:
            equations = "; ".join(str(flow).splitlines())
            title = f"the flow {equations if len(equations) <= _LONGEST_SHOWN else repr(flow.name)}"
            settings = [f"{name} = {short(value)}" for name, value in flow.params.items()]
            title += f" ({', '.join(settings)})" if settings else ""
        names = [scheme.name for scheme in schemes]
        lines += [f"Against {title}{scope}", *(_verdict(study, name) for name in names), *_ranking(study, names)]
        scope = ":"
    return "\n".join(lines)


def _verdict(study: Findings, name: str) -> str:
    fit = study._fits[name]
    clauses = [_order(fit) if np.isfinite(study.error[name]).any() else "no run finished"]
    if fit.converges is None:
        clauses[0] += f", since it may itself be off by {_resolution(study, name).min():.2g}"
    elif study._is_stochastic:
        mean = study._mean_fits[name]
        clauses.append(f"its mean: {'no order above the sampling noise' if mean.order is None else _order(mean)}")
    return f"  {name}: {'; '.join([*clauses, _breakdown(study, name)])}."


def _order(fit: Fit) -> str:
    if fit.exact:
        return "exact, up to rounding"
    if fit.order is not None:
        # "± 0.00" would claim that there is no noise.
        noise = f" ± {max(fit.standard_error, 0.01):.2f}" if fit.standard_error else ""
        return f"order {fit.order:.2f}{noise}" + (f", down to a floor near {fit.floor:.0e}" if fit.floor else "")
    if fit.converges is None:
        return "no verdict: the reference cannot resolve its errors"
    return "no order is visible at these steps" if fit.converges else "does not converge to the flow at these steps"


def _resolution(study: Findings, name: str) -> np.ndarray:
    return study._pooled({name: study.resolution})[name]


def _breakdown(study: Findings, name: str) -> str:
    statuses = study.status[name].reshape(-1, len(study.step))
    is_broken = statuses != "done"
    if not is_broken.any():
        return "never broke down"
    level = min(np.flatnonzero(is_broken.any(axis=0)), key=lambda k: study.step[k])
    causes = ", ".join(sorted(set(statuses[is_broken[:, level], level])))
    share = f" from {is_broken[:, level].sum():,} of the starts" if study.batch else ""
    larger = f" and at {others} larger" if (others := is_broken.any(axis=0).sum() - 1) else ""
    return f"broke down at step {study.step[level]:.3g} ({causes}){share}{larger}"


def _ranking(study: Findings, names: Sequence[str]) -> Iterator[str]:
    """Of schemes that share a reference."""
    level, pooled = study.step.argmin(), study._pooled(study.error)
    errors = {name: pooled[name][level] for name in names if np.isfinite(pooled[name][level])}
    if len(errors) < 2:
        return
    best, *others = sorted(errors, key=lambda name: 0 if study.exact[name] else errors[name])
    for other in others:
        if not (study.exact[other] or is_resolved(errors[other], _resolution(study, other)[level])):
            continue
        if study.exact[other] or errors[other] <= _SAME * errors[best]:
            verdict = f"{best} and {other} are equally close to the flow"
        elif study.exact[best]:
            verdict = f"{best} is on the flow, and {other} is {errors[other]:.3g} away"
        elif not is_resolved(errors[best], _resolution(study, best)[level]):
            verdict = f"{best} is closer to the flow than {other}, which is {errors[other]:.3g} away"
        else:
            factor = float(f"{errors[other] / errors[best]:.3g}")
            verdict = f"{best} is closer to the flow than {other}, by a factor of {factor:,g}"
        yield f"At step {study.step[level]:.3g}, {verdict}."
