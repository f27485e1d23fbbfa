"""The line search of every solver, over the whole range of the floats."""

import math

from flowopt.kernels.jit import inlined

EPSILON = 2.0**-52
HUGE = 1e308
LEAST = math.ulp(0.0)
# Enough to reach any float and to close a bracket on it.
TRIALS = 100


@inlined
def line_search(
    length: float, slope: float, short: float, long: float, tolerance: float, loose: float, guess: float
) -> tuple[bool, float, float, float]:
    """One turn of a search for the least of a convex function on a ray: `(is_done, length, short, long)`.

    The caller begins at length 1 with the bracket (0, inf), and evaluates each length that it is given. `slope` is
    the derivative there, in units of that at 0, and NaN or infinite outside the domain. Slopes keep their digits long
    after differences of values have lost theirs.

    A slope within `tolerance` ends the search, which is the strong Wolfe condition. Once the minimum is known to a
    factor of 2, so does a fall within `loose`. A `guess` inside the bracket is tried next, and a bracket that has
    closed ends on `short`.
    """
    if length == short or abs(slope) <= tolerance:
        return True, length, short, long
    short, long = (length, long) if slope < 0.0 else (short, length)
    if -loose <= slope <= min(loose, 0.1) and long <= 2.0 * short:
        return True, length, short, long
    if short < guess < long:
        length = guess
    elif long == math.inf:
        length = min(short * max(2.0, short), HUGE)
    elif short == 0.0 and long > 1e-150:
        length = long * min(0.5, long)
    else:
        length = short + (long - short) / 2 if long <= 2.0 * short else math.sqrt(max(short, LEAST)) * math.sqrt(long)
    return False, length if length < long else short, short, long
