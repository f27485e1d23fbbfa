"""Well-known potentials, for any dimension. Each is a formula, and is derived just as a user's would be."""

from collections.abc import Mapping
from typing import Any

from flowopt.model.potential import Potential
from flowopt.model.spectral import spectral_potential

__all__ = [
    "burg",
    "entropy",
    "euclidean",
    "fermi_dirac",
    "hellinger",
    "hyperbolic",
    "log_barrier",
    "log_det",
    "mahalanobis",
    "p_norm",
    "spectral",
    "tsallis",
    "von_neumann",
]


def euclidean() -> Potential:
    """Half the squared length. MD and NGD are both gradient descent."""
    return Potential("sum(w^2)/2")


def mahalanobis(Q: Any) -> Potential:
    """Half of w'Qw, for a positive definite matrix, dense or sparse: preconditioned gradient descent."""
    return Potential("dot(w, Q @ w)/2", params={"Q": Q})


def p_norm(p: float) -> Potential:
    """The squared p-norm over 2(p - 1), for p > 1. Up to p = 2 it is 1-strongly convex in that norm."""
    if not p > 1:
        raise ValueError(f"p_norm needs p > 1, not {p}: otherwise it is not strictly convex.")
    return Potential("sum(abs(w)^p)^(2/p)/(2*(p - 1))", params={"p": p})


def entropy() -> Potential:
    """Negative entropy, on w > 0. MD multiplies the weights by exponentials."""
    return Potential("sum(w*log(w) - w)")


def burg() -> Potential:
    """Burg's entropy, on w > 0. Its divergence is Itakura and Saito's."""
    return Potential("-sum(log(w))")


def fermi_dirac() -> Potential:
    """Binary entropy, on 0 < w < 1. Its gradient is the logit."""
    return Potential("sum(w*log(w) + (1 - w)*log(1 - w))")


def hyperbolic(beta: float) -> Potential:
    """Hyperbolic entropy, for beta > 0: Euclidean where abs(w) is below beta, and like entropy above."""
    return Potential("sum(w*asinh(w/beta) - sqrt(w^2 + beta^2))", params={"beta": beta})


def tsallis(q: float) -> Potential:
    """Negative Tsallis entropy, on w > 0, for q > 0 other than 1. It tends to entropy as q tends to 1."""
    if not q > 0 or q == 1:
        raise ValueError(f"tsallis needs q > 0 and q != 1, not {q}. The limits are burg() and entropy().")
    return Potential("sum(w^q - w)/(q - 1)", params={"q": q})


def hellinger() -> Potential:
    """The lower half circle, on -1 < w < 1."""
    return Potential("-sum(sqrt(1 - w^2))")


def log_barrier(A: Any, b: Any) -> Potential:
    """The logarithmic barrier of the polytope A w < b."""
    return Potential("-sum(log(b - A @ w))", params={"A": A, "b": b})


def spectral(formula: Any, n: int, *, params: Mapping[str, Any] | None = None) -> Potential:
    """A potential in one variable, or its formula, summed over the eigenvalues of a symmetric n by n matrix X."""
    return spectral_potential(formula if isinstance(formula, Potential) else Potential(formula, params=params), n)


def log_det(n: int) -> Potential:
    """Minus the log determinant, on positive definite n by n matrices."""
    return spectral("-log(x)", n)


def von_neumann(n: int) -> Potential:
    """Negative von Neumann entropy, on positive definite n by n matrices. MD adds to the matrix logarithm."""
    return spectral("x*log(x) - x", n)
