"""The two ways in which no minimizer is found."""


class NoMinimizerError(ValueError):
    """The objective keeps falling as the point moves off to infinity."""


class ConvergenceError(RuntimeError):
    """The search ended without showing that it had reached a minimizer."""
