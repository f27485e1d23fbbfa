"""Online learning: the rows arrive in order, and a rule plays a point before it sees each."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.dynamics.arguments import plain_spelling, require_rows
from flowopt.dynamics.run import run
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.steps import Schedule, plan_steps
from flowopt.learning.errors import NoMinimizerError
from flowopt.learning.leaders import leaders
from flowopt.learning.minimizer.feasible import FeasibleSet, require_dimension
from flowopt.learning.play import Play
from flowopt.memory import require_memory
from flowopt.model.problem import Problem

_RULES = ("ftl", "btl", "ftrl", "linearized_ftrl", "mirror_descent")


class LinearizedLeader(Scheme):
    """A step goes to the minimizer of <sum of all gradients so far, w> + psi / step.

    Unlike in dual averaging, the gradients are not weighted by their steps, and the start leaves no trace.
    """

    _is_lazy = True

    def __init__(self) -> None:
        super().__init__("z = z + grad(w); theta = -step*z", state={"z": 0}, name="linearized_ftrl")


def online(problem: Problem, rule: str, step: Any = None) -> Play:
    """Play a rule against the rows of the problem's data, in order.

    Parameters
    ----------
    problem : Problem
    rule : str
        What is played in round k, within the constraint. All but "btl" start at the minimizer of psi.

        - "ftl": the minimizer of the earlier losses, with ties broken by psi.
        - "btl": the same with the current loss too, which no learner could know.
        - "ftrl": the minimizer of the sum of the earlier losses, plus psi / step_k.
        - "linearized_ftrl": the same, with each loss replaced by its tangent at the point played.
        - "mirror_descent": a step of size step_(k - 1) on the previous loss.
    step : float, str or Schedule
        A number, or a schedule such as ``"1/sqrt(k)"``. FTL and BTL take none, and ignore one.

    Examples
    --------
    >>> import flowopt as fo
    >>> losses = fo.Objective("z*w", data={"z": [-2, 1, 0]})
    >>> online(fo.Problem("w^2/2", losses, fo.Box(-1, 1)), "mirror_descent", 1).w.ravel()
    array([0., 1., 0.])
    """
    rows = require_rows(problem, "online plays one row in each round")
    name = plain_spelling(rule)
    if name not in _RULES:
        raise ValueError(f"There is no online rule {rule!r}. Choose from {', '.join(_RULES)}.")
    m, d = rows.count, require_dimension(problem)
    steps = np.full(m, np.inf) if name in ("ftl", "btl") else _read_steps(step, name, m)
    require_memory(6.0 * m * d, f"The points of {m:,} rounds in {d:,} coordinates", "Play fewer rows.")
    feasible = FeasibleSet(problem, d)
    if name == "btl":
        return Play(problem, name, leaders(problem, rows, feasible, 1 / steps))

    first = feasible.mirror(np.zeros((1, d)))
    if not np.isfinite(first).all():
        raise NoMinimizerError(
            "Play starts at the minimizer of psi over the constraint, and psi has none there. "
            "Give a bounded constraint, or another potential."
        )
    if m == 1:
        return Play(problem, name, first)
    if name in ("ftl", "ftrl"):
        return Play(problem, name, np.vstack([first, leaders(problem, rows, feasible, 1 / steps[1:])]))
    scheme, used = (name, steps[:-1]) if name == "mirror_descent" else (LinearizedLeader(), steps[1:])
    sizes = used[0] if (used == used[0]).all() else Schedule(used)
    path = run(problem, scheme, first[0], sizes, steps=m - 1, batch_size=1, sampling="one_pass")
    return Play(problem, name, path.w)


def _read_steps(step: Any, rule: str, count: int) -> np.ndarray:
    """The steps (count,) of the rounds k = 1, 2, ..."""
    if step is None:
        raise ValueError(
            f"The rule {rule!r} needs a step: a number such as bounds.online_step(...), or a schedule "
            "such as '1/sqrt(k)'."
        )
    plan = plan_steps(step, count, None, None, one_start=False)
    if plan.scale.ndim:
        raise ValueError(
            "online plays one game, so step is one number. For a step in each round, give Schedule(values)."
        )
    return np.full(count, plan.scale) if plan.schedule is None else Schedule(plan.schedule._sizes(0, count)).values
