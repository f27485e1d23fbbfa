"""Learning as optimization: empirical risk minimization, online rules, and their guarantees."""

from flowopt.learning import bounds

__all__ = ["bounds"]
