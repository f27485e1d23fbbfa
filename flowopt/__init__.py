"""Gradient flows, mirror descent and natural gradient descent, compiled from a formula.

>>> import flowopt as fo
>>> problem = fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2")
>>> round(fo.compare(problem, [0.2, 2.0], t=5).order["mirror_descent"], 1)
1.0
"""

import lazy_loader

from flowopt.errors import shorten_tracebacks as _shorten_tracebacks
from flowopt.storage.unversioned import install as _install
from flowopt.stored import public as _public

__version__ = "0.2.0"

# SymPy and Numba take a second to import, so each name in __init__.pyi is fetched when it is first used.
_fetch, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_install()
_shorten_tracebacks()


def __getattr__(name: str) -> object:
    return globals().setdefault(name, _public(_fetch(name)))
