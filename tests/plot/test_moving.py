import re
import sys
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from ipywidgets import FloatLogSlider
from matplotlib import pyplot
from PIL import Image

import flowopt as fo
from flowopt.kernels.cache import compilations


@pytest.fixture(scope="module")
def problem():
    potential = fo.Potential("c*x*log(x) + y*log(y)", params={"c": 1})
    return fo.Problem(potential, fo.Objective("a*x + 3*y", params={"a": 1}))


def test_an_animation_saves_as_a_gif_whose_paths_grow(problem, drawn, tmp_path):
    animation = fo.plot.animate(problem, fo.flow(problem, [1, 1], 2), frames=4)
    reached = []

    def note(*_):
        reached.append(np.nanmin(drawn(animation.ax, "flow")[0].get_xdata()))

    animation.save(tmp_path / "paths.gif", dpi=30, progress_callback=note)
    with Image.open(tmp_path / "paths.gif") as gif:
        assert gif.n_frames == 4
    assert animation.times[[0, -1]].tolist() == [0, 2]
    np.testing.assert_allclose(reached, np.exp(-animation.times), atol=0.02)


def test_a_film_without_ffmpeg_names_it(problem, tmp_path):
    animation = fo.plot.animate(problem, fo.flow(problem, [1, 1], 2), frames=2)
    with pyplot.rc_context({"animation.ffmpeg_path": str(tmp_path / "absent")}):
        for name, options in ("a.mp4", {}), ("a.WEBM", {}), ("a.mov", {"writer": "ffmpeg"}):
            with pytest.raises(RuntimeError, match="needs the program ffmpeg"):
                animation.save(tmp_path / name, **options)
        animation.save(tmp_path / "a.apng", dpi=20)
    assert [path.name for path in tmp_path.iterdir()] == ["a.apng"]


def test_the_explorer_needs_nothing_that_ipywidgets_7_lacks(problem, monkeypatch):
    monkeypatch.setattr("ipywidgets.Widget._repr_mimebundle_", None, raising=False)
    explorer = fo.plot.explore(problem, [1, 1], 0.1, 1)
    view = explorer._repr_mimebundle_(include=None, exclude=None)["application/vnd.jupyter.widget-view+json"]
    assert view == {"version_major": 2, "version_minor": 0, "model_id": explorer.widget.model_id}


def test_sliders_redraw_and_compile_nothing(problem, drawn):
    explorer = fo.plot.explore(problem, [1, 1], 0.1, 1)
    assert list(explorer.sliders) == ["step", "x", "y", "c", "a"]
    count, pictures = compilations(), {bytes(explorer.image.value)}
    for name, value in {"step": 0.5, "x": 0.8, "c": 4, "a": 2}.items():
        explorer.sliders[name].value = value
        pictures.add(bytes(explorer.image.value))
    assert len(pictures) == 5
    (flow,) = drawn(explorer.ax, "flow")
    np.testing.assert_allclose(flow.get_xydata()[-1], [0.8 * np.exp(-0.5), np.exp(-3)], rtol=1e-5)
    assert len(drawn(explorer.ax, "natural gradient left the domain")) == 1
    assert len(drawn(explorer.ax, "stream lines")) == 1
    assert compilations() == count
    assert not pyplot.get_fignums()


def test_a_refused_value_shows_its_message_until_it_is_mended(problem):
    explorer = fo.plot.explore(problem, [1, 1], 0.1, 1, ranges={"c": (-1, 2)})
    picture = bytes(explorer.image.value)
    explorer.sliders["c"].value = -1
    assert "convex" in explorer.message.value
    assert bytes(explorer.image.value) == picture
    explorer.sliders["c"].value = 2
    assert not explorer.message.value
    assert explorer.problem.params["c"] == 2


def test_without_a_kernel_the_explorer_is_a_picture_or_a_line(problem):
    shown = fo.plot.explore(problem, [1, 1], 0.1, 1)._repr_mimebundle_()
    assert shown["image/png"].startswith(b"\x89PNG")
    assert "sliders for step, x, y, c, a: they work in a running notebook" in shown["text/plain"]


def test_a_start_outside_the_constraint_is_projected():
    problem = fo.Problem(fo.potentials.entropy(), "(x - 1/2)^2 + y^2 + z^2", fo.Simplex())
    explorer = fo.plot.explore(problem, [0.2, 0.3, 0.5], 0.1, 1)
    explorer.sliders["x"].value = 0.8
    np.testing.assert_allclose(explorer.trajectories[0].w[0], np.array([0.8, 0.3, 0.5]) / 1.6)


@pytest.mark.parametrize(("ranges", "message"), [({"b": (0, 1)}, "sliders are step, x"), ({"a": (2, 3)}, "between")])
def test_bad_ranges_are_refused(problem, ranges, message):
    with pytest.raises(ValueError, match=message):
        fo.plot.explore(problem, [1, 1], 0.1, 1, ranges=ranges)


def test_the_explorer_names_its_missing_dependency(problem, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ImportError, match="pip install ipywidgets"):
        fo.plot.explore(problem, [1, 1], 0.1, 1)


def test_the_player_has_every_frame_over_one_background(problem):
    animation = fo.plot.animate(problem, fo.flow(problem, [1, 1], 2), frames=5, coordinates="both")
    with pyplot.rc_context({"animation.embed_limit": 0.001, "savefig.dpi": 300, "savefig.bbox": "tight"}):
        html = animation._repr_html_()
    files = [b64decode(text) for text in re.findall(r'base64,([^")]+)', html)]
    background, *frames = (Image.open(BytesIO(file)).convert("RGBA") for file in files)
    assert len(set(files[1:])) == 5 and max(map(len, files[1:])) < len(files[0]) / 5
    whole = np.asarray(Image.open(BytesIO(animation._repr_png_())), float)
    # They differ only where a path crosses the axes' frame.
    assert (np.abs(np.asarray(Image.alpha_composite(background, frames[-1])) - whole) > 20).mean() < 1e-4


def test_the_explorers_window_follows_the_paths_and_its_axes_stay(problem, drawn):
    explorer = fo.plot.explore(problem, [1, 1], 0.1, 1, ranges={"x": (0.5, 9)})
    ax, box, limits = explorer.ax, explorer.ax.get_position().extents, explorer.ax.get_xlim()
    explorer.sliders["x"].value = 9
    assert ax.get_xlim()[1] > 9
    explorer.sliders["x"].value, explorer.sliders["step"].value = 1, 0.5
    assert drawn(ax, "natural gradient left the domain") and ax.get_xlim() == limits
    np.testing.assert_allclose(ax.get_position().extents, box)
    assert ax.get_legend().get_window_extent().y0 > 0


@pytest.mark.parametrize("log", [False, "y"])
def test_a_starts_slider_has_the_scale_of_its_axis(problem, log):
    sliders = fo.plot.explore(problem, [1, 1], 0.1, 3, log=log).sliders
    assert [name for name in "xy" if isinstance(sliders[name], FloatLogSlider)] == ["y"] * bool(log)
