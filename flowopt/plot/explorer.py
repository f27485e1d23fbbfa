"""A portrait with sliders, for notebooks."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flowopt.dynamics.arguments import one_start, positive_number
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.flow import flow_options
from flowopt.dynamics.integrators.tolerance import Tolerance
from flowopt.dynamics.names import as_schemes
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.system import GradientFlow
from flowopt.dynamics.trajectory import Trajectory
from flowopt.kernels.blocks import Layout
from flowopt.model.problem import Problem
from flowopt.plot import sets, style
from flowopt.plot.extent import states_to_show
from flowopt.plot.legend import add_key, add_legend
from flowopt.plot.plan import LEVELS, STREAMS, Plan, draw_backgrounds, open_panels, plan_panels
from flowopt.plot.plane import Plane
from flowopt.plot.runs import SCHEMES, flows_of, quiet_flow, quiet_run
from flowopt.plot.sliders import make_sliders
from flowopt.plot.window import choose_window

_MOST_START_SLIDERS = 6
# JupyterLab saves a widget's name but not its state, and with a new kernel shows an error in its place. There, and only
# while the cell has no live widget, this hides the error and shows the picture.
_WITHOUT_KERNEL = """<style>
.jp-OutputArea:has(.flowopt-saved):not(:has(.flowopt-live)) {
  .flowopt-saved {display: block !important}
  .jp-OutputArea-child:has(+ * .flowopt-saved) {display: none}
}
</style><div class="flowopt-saved" style="display: none"><img src="data:image/png;base64,%s" alt="a portrait">
<p>Run this cell for the sliders.</p></div>"""
# The text has the theme's own colour.
_REFUSAL = '<div style="border-left: 4px solid #E53935; padding-left: 0.6em; line-height: 1.4">%s</div>'


def explore(
    problem: Problem,
    w0: Any,
    step: float,
    t: float,
    *,
    schemes: Any = SCHEMES,
    dynamics: Dynamics | None = None,
    ranges: Mapping[str, Any] | None = None,
    coordinates: str = "primal",
    pair: Any = None,
    window: Any = None,
    log: bool | str = False,
    ax: Any = None,
) -> Explorer:
    """A `portrait` of the flow and some schemes, with sliders for the step, the start and the parameters.

    Make it the last line of a notebook's cell. It needs ipywidgets, which the extra "widgets" installs.

    Parameters
    ----------
    problem, coordinates, pair, window, log, ax
        As for `portrait`. Unless it is given, the window grows when a path would leave it.
    w0 : array-like (d,)
        Its first six coordinates get sliders. A start outside the constraint is projected on it.
    step, t : float
    schemes : a scheme or a list of them
    dynamics : Dynamics, optional
        The flow to show, in the place of each scheme's own.
    ranges : {name: (low, high)}, optional
        For "step", a coordinate or a parameter. A positive range of over two decades is logarithmic.
    """
    try:
        import ipywidgets  # noqa: F401
    except ImportError:
        raise ImportError(
            "plot.explore needs ipywidgets. Install it with 'pip install ipywidgets', and restart the kernel."
        ) from None
    start, view = one_start(problem, w0), (coordinates, pair, window, log)
    return Explorer(
        problem,
        start,
        positive_number(step, "step"),
        positive_number(t, "t"),
        as_schemes(schemes),
        dynamics,
        ranges or {},
        view,
        ax,
    )


class Explorer:
    """Sliders and the picture that they redraw. A notebook shows its `widget`.

    Attributes
    ----------
    sliders : {name: slider}
        Setting one's `value` redraws the picture.
    problem, trajectories
        What is drawn now.
    message : ipywidgets.HTML
        Why the sliders' values were refused, or nothing.
    ax : Axes, or an array of two
    """

    def __init__(
        self,
        problem: Problem,
        start: np.ndarray,
        step: float,
        t: float,
        schemes: list[Scheme],
        dynamics: Dynamics | None,
        ranges: Mapping[str, Any],
        view: tuple[Any, ...],
        ax: Any,
    ) -> None:
        import ipywidgets as widgets

        self.problem, self._start, self._t, self._schemes, self._view = problem, start, t, schemes, view
        self._flows = [flow for flow, _ in flows_of(schemes, dynamics)]
        self.trajectories = self._run(problem, start, step)
        self._plans = plan_panels(problem, self.trajectories, *view)
        plane, window, _ = first = self._plans[0]
        if view[2] is None and isinstance(plane, Plane):
            # The start needs room to move in.
            held = window.part(0.1, 0.9).limits.T
            self._plans[0] = first._replace(window=choose_window(plane, window.log, held, held, room=0.3))
        self._first_windows = [plan.window for plan in self._plans]
        if ax is None:
            # Not one of pyplot's figures, which a notebook would show a second time.
            count = len(self._plans)
            size = style.figure_size(style.TALL if count == 1 else style.WIDE, count)
            ax = Figure(size, layout="constrained").subplots(1, count)
        self.ax = ax
        self._twins = problem._coordinates.twins(len(start))
        distinct = np.flatnonzero(self._twins >= np.arange(len(start)))[:_MOST_START_SLIDERS]
        self._names = {int(i): problem._coordinates.label(i) for i in distinct}
        self._params = [name for name, value in problem.params.items() if np.ndim(value) == 0]
        visited = states_to_show(problem, self._plans[0].paths, is_dual=False)[0]
        self.sliders = make_sliders(problem, start, step, self._names, self._params, visited, ranges, _log_axes(first))
        self.message = widgets.HTML()
        self.image = widgets.Image(format="png")
        controls = widgets.VBox([*self.sliders.values()], layout={"flex": "0 0 auto"})
        beside = {"flex_flow": "row wrap", "align_items": "flex-start"}
        self.widget = widgets.VBox([widgets.HBox([self.image, controls], layout=beside), self.message])
        self.widget.add_class("flowopt-live")
        _compile_rare_paths(problem, start)
        self._placements: list[dict[str, Any]] | None = None
        self._draw(is_new_background=True)
        for slider in self.sliders.values():
            slider.observe(self._update, "value")

    def __repr__(self) -> str:
        return f"<Explorer with sliders for {', '.join(self.sliders)}: they work in a running notebook>"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": _WITHOUT_KERNEL % b64encode(self.image.value).decode(), "text/plain": ""}, raw=True)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        # The picture is for wherever the notebook is read with no kernel behind it.
        return {
            # ipywidgets 7 has no method that gives this.
            "application/vnd.jupyter.widget-view+json": {
                "version_major": 2,
                "version_minor": 0,
                "model_id": self.widget.model_id,
            },
            "text/plain": repr(self),
            "image/png": bytes(self.image.value),
        }

    def _run(self, problem: Problem, start: np.ndarray, step: float) -> list[Trajectory]:
        runs = [quiet_run(problem, scheme, start, step, t=self._t) for scheme in self._schemes]
        return [*(quiet_flow(problem, start, self._t, flow, rtol=1e-6) for flow in self._flows), *runs]

    def _update(self, _change: Any) -> None:
        values = {name: slider.value for name, slider in self.sliders.items()}
        changed = {name: values[name] for name in self._params if values[name] != self.problem.params[name]}
        start = self._start.copy()
        for i, name in self._names.items():
            start[i] = start[self._twins[i]] = values[name]
        try:
            problem = self.problem.with_params(**changed) if changed else self.problem
            trajectories = self._run(problem, sets.nearest_feasible(problem, start), values["step"])
            plans = plan_panels(problem, trajectories, *self._view)
            if changed and self._view[0] != "primal":  # The mirror map may be another.
                self._first_windows[-1] = plans[-1].window
            plans = [one._replace(window=one.window | w) for one, w in zip(plans, self._first_windows, strict=True)]
            has_moved = any((a.window.limits != b.window.limits).any() for a, b in zip(plans, self._plans, strict=True))
            self.problem, self.trajectories, self._plans = problem, trajectories, plans
            self._draw(is_new_background=bool(changed) or has_moved)
        except ValueError as refusal:
            self.message.value = _REFUSAL % escape(str(refusal), quote=False)
        else:
            self.message.value = ""

    def _draw(self, *, is_new_background: bool) -> None:
        axes = np.ravel(self.ax)
        # A slice goes through the first run's end, and a history's choice of coordinates depends on the runs.
        view = self._plans[0].view
        if is_new_background or (view.is_slice if isinstance(view, Plane) else view.d > 1):
            for ax in axes:
                ax.clear()
            self._panels = open_panels(self._plans, self.ax)[1]
            for ax in axes if self._placements else ():
                ax.set_aspect("auto")  # They keep their first shape, whatever the window's.
            draw_backgrounds(self._panels, STREAMS, LEVELS)
            self._background = {artist for ax in axes for artist in (*ax.lines, *ax.texts)}
        for panel, plan in zip(self._panels, self._plans, strict=True):
            for artist in {*panel.ax.lines, *panel.ax.texts} - self._background:
                artist.remove()
            panel.draw_paths(plan.paths)
        self._placements = self._placements or self._fix_layout()
        add_legend(*axes, placements=self._placements)
        self.image.value = style.as_png(axes[0], compress_level=1)

    def _fix_layout(self) -> list[dict[str, Any]]:
        """Lay the axes out once, with room in the legend for every run to break down. Gives its placements."""
        axes = np.ravel(self.ax)
        spares = [add_key(axes[0], f"{path.look.label} left the domain", zorder=5) for path in self._plans[0].paths]
        placements = add_legend(*axes)
        axes[0].figure.figure.draw_without_rendering()
        for ax in axes:
            # This takes them out of the layout, with some room for the longer numbers of another window.
            place = ax.get_position()
            ax.set_axes_locator(None)
            ax.set_position(place.shrunk(0.95, 0.95).anchored("SE", place))
        for spare in spares:
            spare.remove()
        return placements


def _log_axes(plan: Plan) -> list[int]:
    """The coordinates that are drawn along a logarithmic axis."""
    view, log = plan.view, plan.window.log
    if view.is_dual:
        return []
    return list(view.matrix[log].argmax(axis=1) if isinstance(view, Plane) else view.shown if log[1] else [])


def _compile_rare_paths(problem: Problem, start: np.ndarray) -> None:
    """Compile now what a breakdown, a stiff flow or a longer path would need, so that no slider waits."""
    system, d = GradientFlow(problem), len(start)
    system.jacobian(d)
    Tolerance(system, Layout(d), flow_options(), 1.0).on_state()
    # A few points and many have different kernels.
    for count in 1, 512:
        w = np.tile(start, (count, 1))
        system.rates_at(system.initial_state(problem._starts(w)))
        sets.can_start(problem, w)
        sets.values(problem, w)
