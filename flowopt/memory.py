"""Refusing a result that cannot fit in memory, before any work is done on it."""

import math

import psutil

from flowopt.errors import TooLargeError

# Anything smaller is not worth asking the system about.
_SMALL = 2**26


def require_memory(numbers: float, what: str, remedy: str) -> None:
    """Raise unless this many float64 numbers fit comfortably in the memory that is free."""
    size = 8 * numbers
    if size > _SMALL and size > (free := 0.7 * psutil.virtual_memory().available):
        raise TooLargeError(f"{what} would take {_gigabytes(size)}, and {_gigabytes(free)} is free. {remedy}")


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{max(0, 1 - int(math.log10(size / 1e9)))}f} GB"
