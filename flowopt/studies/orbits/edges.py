"""The edges of a geometry's domain, which a run can tend to without ever arriving."""

from __future__ import annotations

import numpy as np

from flowopt.model.metric import Metric
from flowopt.model.potential import Potential


def nearest_edges(geometry: Potential | Metric, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For points (..., d): each coordinate's nearer bound, or an infinity, and the sign that leads in."""
    low, high = geometry.bounds(w.shape[-1])
    is_low = w - low <= high - w
    return np.where(is_low, low, high), np.where(is_low, 1.0, -1.0)
