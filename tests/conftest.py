import os

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
# The tests already run on every core, where the threads of BLAS would only wait for one another.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _without_taylor(request, monkeypatch):
    """A case with the mark of `compiled.WITHOUT_TAYLOR` takes the other compiled stepper."""
    if request.node.get_closest_marker("without_taylor"):
        monkeypatch.setattr("flowopt.dynamics.integrators.compiled.taylor_program", lambda *_, **__: None)
