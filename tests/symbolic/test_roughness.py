"""Kinks that the proximal gradient must refuse, at places known in closed form."""

import numpy as np
import pytest

import flowopt as fo
from flowopt.symbolic.reading.reader import read
from flowopt.symbolic.roughness import stray_kink


@pytest.mark.parametrize("level", [2, 3])
def test_a_kink_close_to_the_edge_of_the_domain_is_found(level):
    """A full Newton step towards it leaves the domain."""
    text = f"max(atanh(x), {level} + y^2)"
    below, above = (fo.Objective(text).gradient([np.tanh(level) + side, 0])[0] for side in (-1e-9, 1e-9))
    assert (below, above) == pytest.approx((0, np.cosh(level) ** 2), rel=1e-5)
    assert stray_kink(*read(text)) is not None
