"""Redraw the pictures of the docs: ``python docs/images/make.py [NAME ...]``.

To add one, write a function that returns its axes, and mark it with `@picture`. It is saved under its name.
"""

import argparse
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot
from PIL import Image

import flowopt as fo

PICTURES: dict[str, Callable[[], Any]] = {}


def picture(draw: Callable[[], Any]) -> Callable[[], Any]:
    PICTURES[draw.__name__] = draw
    return draw


def valley() -> fo.Problem:
    return fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2")


def simplex() -> fo.Problem:
    return fo.Problem(fo.potentials.entropy(), "(x - 0.5)^2 + (y - 0.3)^2 + 2*(z - 0.2)^2 + x*y", fo.Simplex())


def three_runs(problem: fo.Problem, w0: list[float], step: float, t: float) -> list[fo.Trajectory]:
    schemes = (fo.run(problem, name, w0, step, t=t) for name in ("mirror_descent", "natural_gradient"))
    return [fo.flow(problem, w0, t), *schemes]


def two_panels() -> Any:
    return pyplot.subplots(1, 2, figsize=(11, 5.2), layout="constrained")[1]


@picture
def portrait() -> Any:
    problem = valley()
    return fo.plot.portrait(problem, *three_runs(problem, [0.2, 2], 0.04, 5), coordinates="both")


@picture
def example() -> Any:
    problem, (left, right) = valley(), two_panels()
    fo.plot.portrait(problem, *three_runs(problem, [0.2, 2], 0.04, 5), ax=left)
    return fo.compare(problem, [0.2, 2], t=5).plot(ax=right)


@picture
def bifurcation() -> Any:
    problem = fo.Problem("w*log(w) - w", "(w - 1)^2/2")
    return fo.bifurcation(problem, "mirror_descent", 0.5, np.linspace(1.8, 3, 1500)).plot()


@picture
def triangle() -> Any:
    problem, (left, right) = simplex(), two_panels()
    fo.plot.portrait(problem, *three_runs(problem, [0.05, 0.15, 0.8], 0.6, 8), ax=left)
    return fo.plot.balls(problem, at=5, ax=right)


@picture
def steps() -> Any:
    problem, (left, right) = valley(), two_panels()
    fo.plot.step(problem, [0.5, 2], 0.02, ax=left)
    return fo.plot.modified(problem, [0.2, 2], 0.015, 0.3, terms=2, ax=right)


@picture
def closer() -> Any:
    return fo.plot.closer(valley(), 0.03, 2, resolution=300)


@picture
def cloud() -> Any:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)) @ [[1, 0.5], [0, 0.8]]
    loss = fo.Objective("(dot(x, w) - y)^2/2", data={"x": x, "y": x @ [1.5, 0.5] + 0.7 * rng.normal(size=200)})
    return fo.plot.cloud(fo.Problem(fo.potentials.entropy(), loss), [0.2, 2], 0.005, 4, seed=0)


def save(name: str) -> None:
    drawn = BytesIO()
    np.ravel(PICTURES[name]())[0].figure.savefig(drawn, format="png", dpi=90)
    pyplot.close("all")
    # A palette makes the file much smaller.
    small = Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MEDIANCUT)
    small.save(Path(__file__).with_name(f"{name}.png"), optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Redraw the pictures of the docs.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(PICTURES)}; all by default")
    names = parser.parse_args().names
    for unknown in set(names) - PICTURES.keys():
        parser.error(f"there is no picture {unknown!r}")
    for name in names or PICTURES:
        save(name)
