"""Gradient flows, mirror descent and natural gradient descent, compiled from a formula.

>>> import flowopt as fo
>>> problem = fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2")
>>> round(fo.compare(problem, [0.2, 2.0], t=5).order["mirror_descent"], 1)
1.0
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# SymPy and Numba take a second to import, so each name is fetched when it is first used.
_MODULES = {
    "learning": "flowopt.learning",
    "plot": "flowopt.plot",
    "potentials": "flowopt.model.catalogue",
}
_NAMES = {
    "flowopt.errors": ["DomainError", "FormulaError", "RunWarning", "TooLargeError"],
    "flowopt.kernels.cache": ["clear_cache"],
    "flowopt.model.constraints": ["Affine", "Ball", "Box", "Simplex", "Sublevel"],
    "flowopt.model.metric": ["Metric"],
    "flowopt.model.objective": ["Objective"],
    "flowopt.model.potential": ["Potential"],
    "flowopt.model.problem": ["Problem"],
    "flowopt.dynamics.flow": ["flow"],
    "flowopt.dynamics.modified": ["modified_field", "modified_flow"],
    "flowopt.dynamics.run": ["mirror_descent", "natural_gradient", "run"],
    "flowopt.dynamics.schemes": ["RungeKutta"],
    "flowopt.dynamics.steepest": ["SteepestDescent"],
    "flowopt.dynamics.steps": ["Schedule"],
    "flowopt.dynamics.trajectory": ["Trajectory"],
    "flowopt.studies.bifurcation": ["bifurcation"],
    "flowopt.studies.compare": ["compare"],
    "flowopt.studies.stability": ["critical_step"],
    "flowopt.studies.moduli": ["lipschitz", "relative_smoothness", "strong_convexity"],
    "flowopt.studies.sweep": ["sweep"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = sorted([*_MODULES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'flowopt' has no attribute {name!r}")
    found = import_module(_MODULES[name]) if name in _MODULES else getattr(import_module(_HOMES[name]), name)
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return __all__
