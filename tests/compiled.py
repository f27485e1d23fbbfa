"""Run expressions through real kernels."""

import numpy as np
import pytest

from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.kernel import Kernel
from flowopt.symbolic.arrays import axis_of

# A method for flows. Plain "compiled" is Taylor's wherever that applies.
WITHOUT_TAYLOR = pytest.param("compiled", id="without_taylor", marks=pytest.mark.without_taylor)


def run_compiled(outputs, values, *inputs):
    """Each input is (its symbols, rows of shape (count, d)). Gives one row of outputs for each."""
    symbols, rows = zip(*inputs, strict=True)
    along, d = axis_of(outputs[0]), rows[0].shape[1]
    kernel = Kernel("tested", symbols, outputs, along=along)
    return apply(lambda layout: kernel.bind(values, layout), Layout(d), len(outputs) if along is None else d, *rows)


def assert_accurate(got, truth, points, rtol):
    """Relative accuracy, wherever the truth is a normal float64 or 0."""
    truth = np.array(truth, dtype=float).reshape(got.shape)
    assert np.isfinite(truth).any()
    with np.errstate(invalid="ignore"):
        wrong = np.isfinite(truth) & ~(np.abs(got - truth) <= rtol * np.abs(truth) + 1e-305)
    assert not wrong.any(), [
        (points[i].tolist(), int(j), got[i, j].item(), truth[i, j].item()) for i, j in np.argwhere(wrong)[:6]
    ]
