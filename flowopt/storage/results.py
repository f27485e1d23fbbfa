"""The saved states of the results of studies and of online games.

What a result has concluded is saved with it, as `known`, and is not worked out again by a later version's methods.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.arrays import read_only
from flowopt.learning.play import Play
from flowopt.model.points import Points
from flowopt.model.problem import Problem
from flowopt.stored import State
from flowopt.studies.comparison.measure import Errors, Experiment, Outcome
from flowopt.studies.comparison.norms import read_norm
from flowopt.studies.comparison.order import Fit
from flowopt.studies.comparison.reference import Accuracy
from flowopt.studies.comparison.study import Study
from flowopt.studies.constants.moduli import Modulus
from flowopt.studies.orbits.bifurcation import Bifurcation
from flowopt.studies.orbits.stepmap import StepMap


def _held(result: Any, *names: str) -> State:
    return {name: vars(result)[name] for name in names if name in vars(result)}


def _save_study(study: Study) -> State:
    experiment, starts = study._experiment, study._experiment.starts
    return {
        **_held(experiment, "problem", "t", "schemes", "at", "sampling", "rtol", "dynamics"),
        "starts": starts.rows.reshape(*starts.batch, starts.d),
        "norm": experiment.norm.name,
        "step": study.step,
        "accuracy": study._accuracy._asdict(),
        "outcomes": [
            {name: vars(outcome) | {"errors": outcome.errors._asdict()} for name, outcome in level.items()}
            for level in study._outcomes
        ],
        "fits": [
            {name: fit._asdict() for name, fit in fits.items()} for fits in _held(study, "_fits", "_mean_fits").values()
        ],
        "known": _held(study, "predicted", "predicted_spread"),
    }


def _load_study(
    problem: Problem,
    starts: np.ndarray,
    norm: Any,
    step: np.ndarray,
    accuracy: State,
    outcomes: list[State],
    fits: list[State],
    known: State,
    **settings: Any,
) -> Study:
    study = Study(
        Experiment(problem, Points(starts, problem._coordinates, "w0"), norm=read_norm(norm, problem), **settings),
        # The oldest studies have one number for the motion of all starts.
        Accuracy(**accuracy | {"motion": np.broadcast_to(accuracy["motion"], accuracy["rounding"].shape)}),
        step,
        [
            {name: Outcome(**outcome | {"errors": Errors(**outcome["errors"])}) for name, outcome in level.items()}
            for level in outcomes
        ],
        *({name: Fit(**fit) for name, fit in each.items()} for each in fits),
    )
    vars(study).update(known)
    return study


def _save_bifurcation(diagram: Bifurcation) -> State:
    return {
        "problem": diagram.problem,
        "scheme": diagram._stepmap.scheme,
        "start": diagram._stepmap.w0,
        "lead": diagram._lead,
        "known": _held(diagram, "step", "steps", "points", "status", "ok", "period", "lyapunov", "doublings"),
    }


def _load_bifurcation(problem: Problem, scheme: Any, start: np.ndarray, lead: np.ndarray, known: State) -> Bifurcation:
    """`lead` holds each orbit's state before its last points: theta or the point, and then the memory."""
    diagram = object.__new__(Bifurcation)
    stepmap = StepMap.starting_at(problem, scheme, Points(start, problem._coordinates, "w0"))
    vars(diagram).update(known, problem=problem, name=scheme.name, _stepmap=stepmap, _lead=lead)
    return diagram


def _save_play(play: Play) -> State:
    return {**_held(play, "problem", "rule"), "known": _held(play, "w", "losses", "average", "best", "regrets")}


def _load_play(problem: Problem, rule: str, known: State) -> Play:
    play = object.__new__(Play)
    vars(play).update({name: read_only(array) for name, array in known.items()}, problem=problem, rule=rule)
    return play


KINDS = {
    "Study": (_save_study, _load_study),
    "Bifurcation": (_save_bifurcation, _load_bifurcation),
    "Modulus": (Modulus._asdict, Modulus),
    "Play": (_save_play, _load_play),
}
