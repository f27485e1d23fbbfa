"""Pictures under a user's own Matplotlib settings."""

from itertools import pairwise

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb

import flowopt as fo

PAPER = {"figure.figsize": (3.25, 2.4), "font.size": 8, "lines.linewidth": 0.75, "lines.markersize": 3}
VALLEY = fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2")
START = [0.2, 2]


@pytest.fixture(scope="module")
def pictures():
    runs = [fo.flow(VALLEY, START, 1), *(fo.run(VALLEY, s, START, 0.04, t=1) for s in ("mirror_descent", "heun_dual"))]
    study = fo.compare(VALLEY, START, 1, schemes=["mirror_descent", "natural_gradient", "heun_dual"])
    return {
        "study": study.plot,
        "cost": lambda ax: study.plot("gradients", ax=ax),
        "portrait": lambda ax: fo.plot.portrait(VALLEY, *runs, streams=20, ax=ax),
        "history": lambda ax: fo.plot.history(VALLEY, *runs, ax=ax),
        "distance": lambda ax: fo.plot.distance(VALLEY, *runs, ax=ax),
    }


@pytest.mark.parametrize("figure", ["new", "own", "own and tight", "new, resized", "own, resized"])
@pytest.mark.parametrize("name", ["study", "cost", "portrait", "history", "distance"])
def test_a_small_figure_clips_and_hides_nothing(pictures, name, figure):
    with pyplot.rc_context(PAPER | ({"figure.figsize": (7, 5)} if "resized" in figure else {})):
        ax = pictures[name](ax=None if "new" in figure else pyplot.subplots()[1])
        if "resized" in figure:
            ax.figure.draw_without_rendering()
            ax.figure.set_size_inches(3.25, 2.4)
            ax.figure.set_dpi(300)
        if "tight" in figure:
            ax.figure.tight_layout()
        ax.figure.draw_without_rendering()
        assert ax.figure.get_size_inches().tolist() == [3.25, 2.4]
        legend = ax.get_legend().get_window_extent()
        for box in legend, *(text.get_window_extent() for text in (ax.xaxis.label, ax.yaxis.label, *ax.texts)):
            assert ax.figure.bbox.padded(1).count_contains(box.corners()) == 4
        for line in ax.lines:
            points = line.get_transform().transform(line.get_xydata())
            assert not legend.count_contains(points[[ax.bbox.contains(*point) for point in points]])
        assert not legend.overlaps(ax.xaxis.label.get_window_extent())
        ticks = [label.get_window_extent() for label in ax.get_xticklabels()]
        assert not any(a.overlaps(b) for a, b in pairwise(ticks))
        assert ax.bbox.height > 0.35 * ax.figure.bbox.height


@pytest.mark.parametrize("change", ["remove", "move", "replace"])
def test_labels_stay_on_the_page_and_a_changed_legend_stays_changed(pictures, change):
    with pyplot.rc_context(PAPER):
        ax = pictures["study"](ax=pyplot.subplots()[1])
        if change == "remove":
            ax.get_legend().remove()
        elif change == "move":
            ax.get_legend().set_loc("lower right")
        else:
            ax.legend(loc="lower right")
        legend = ax.get_legend()
        for width in 3.25, 3:
            ax.figure.set_figwidth(width)
            ax.figure.draw_without_rendering()
            assert ax.get_legend() is legend
            for label in ax.xaxis.label, ax.yaxis.label:
                assert ax.figure.bbox.padded(1).count_contains(label.get_window_extent().corners()) == 4


@pytest.mark.parametrize("name", ["study", "portrait", "history"])
def test_lines_and_markers_scale_with_the_settings(pictures, name):
    def sizes():
        return np.array([(line.get_linewidth(), line.get_markersize()) for line in pictures[name](ax=None).lines])

    usual = sizes()
    with pyplot.rc_context({"lines.linewidth": 0.75, "lines.markersize": 2}):
        np.testing.assert_allclose(sizes(), usual * [1 / 2, 1 / 3])


def test_the_flow_is_light_on_a_dark_background(pictures, drawn):
    with pyplot.style.context("dark_background"):
        assert min(to_rgb(drawn(pictures["portrait"](ax=None), "flow")[0].get_color())) > 0.9


@pytest.mark.parametrize("d", [3, 25])
def test_each_coordinate_has_a_colour_and_each_run_its_dashes(d, drawn):
    problem, rates = fo.Problem("sum(w^2)/2", "sum(w^2)/2"), np.arange(1.0, d + 1) ** 3
    ax = fo.plot.history(problem, fo.flow(problem, rates, 1), fo.mirror_descent(problem, rates, 0.1, t=1))
    flow, md = ({line.get_ydata()[0]: line for line in drawn(ax, name)[:d]} for name in ("flow", "mirror"))
    colors = [flow[rate].get_color() for rate in rates]
    assert len(set(colors)) == d and colors == [md[rate].get_color() for rate in rates]
    assert flow[1].get_linestyle() != md[1].get_linestyle()
    assert {text.get_text(): text.get_color() for text in ax.texts}[f"w[{d - 1}]"] == colors[-1]


def test_a_legend_that_was_below_can_be_moved_inside():
    figure, ax = pyplot.subplots(figsize=(3.25, 2.4), layout="constrained")
    fo.compare(fo.Problem("w*log(w)", "(w - 2)^2"), 1.0, t=1).plot(ax=ax)
    figure.canvas.draw()
    assert ax.get_legend().get_window_extent().y1 < ax.bbox.y0
    ax.get_legend().set_loc("lower right")
    figure.canvas.draw()
    box = ax.get_legend().get_window_extent()
    assert ax.bbox.contains(box.x1, box.y0)
    assert ax.legend().get_texts()[0].get_text().startswith("mirror descent: slope")


def test_a_legend_measures_each_axis_once(monkeypatch):
    measured, measure = [], Axis._update_ticks

    def counted(axis, *arguments, **options):
        measured.append(axis)
        return measure(axis, *arguments, **options)

    monkeypatch.setattr(Axis, "_update_ticks", counted)
    fo.plot.portrait(VALLEY, fo.flow(VALLEY, START, 1), coordinates="both", streams=0)
    assert len(measured) == len(set(measured)) == 4


def test_a_legend_under_a_triangle_is_on_the_page_when_first_drawn():
    problem = fo.Problem(fo.potentials.entropy(), "x*y + z^2", fo.Simplex())
    figure, panels = pyplot.subplots(1, 2, figsize=(11, 5.2), layout="constrained")
    for ax in panels:
        fo.plot.balls(problem, at=3, ax=ax)
    figure.draw_without_rendering()
    assert all(ax.get_legend().get_window_extent().y0 >= 0 for ax in panels)
