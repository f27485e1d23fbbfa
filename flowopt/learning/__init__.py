"""Learning as optimization: empirical risk minimization, online rules, and their guarantees."""

from flowopt.learning import bounds
from flowopt.learning.empirical import erm, stability
from flowopt.learning.errors import ConvergenceError, NoMinimizerError
from flowopt.learning.play import Play
from flowopt.learning.rules import online
from flowopt.stored import public

__all__ = ["ConvergenceError", "NoMinimizerError", "Play", "bounds", "erm", "online", "stability"]

for _function in (erm, online, stability):
    public(_function, __name__)
