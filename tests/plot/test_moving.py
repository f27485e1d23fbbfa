import sys

import numpy as np
import pytest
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
