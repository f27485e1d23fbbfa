"""Progress bars and notices, for a person who is watching and for nobody else."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic
from typing import Any

from flowopt.errors import ipython_shell

DELAY = 2.0  # seconds; work that ends sooner shows nothing
_REFRESH = 0.2


class _Bar:
    """A line that appears when `delay` has passed, and is erased at the end."""

    def __init__(self, description: str, delay: float) -> None:
        self.description, self.fraction = description, 0.0
        self.began = monotonic()
        self.due = self.began + delay
        # An IPython display handle or a tqdm bar.
        self.shown: Any = None

    def refresh(self) -> None:
        if (now := monotonic()) < self.due:
            return
        self.due = now + _REFRESH if is_watched() else math.inf
        # Until there is a percent to show, the clock tells that work goes on.
        has_moved = self.fraction >= 0.01
        text = f"{self.description}: " + f"{self.fraction:.0%} in " * has_moved + f"{now - self.began:.0f} s"
        if _in_notebook():
            value = f' value="{self.fraction:.3f}"' * has_moved
            self.shown = _display(text, f"<progress{value}></progress> {text}", self.shown)
        elif is_watched():
            from tqdm import tqdm

            if self.shown is None:
                self.shown = tqdm(total=1, leave=False, bar_format="{desc}")
            self.shown.n, self.shown.bar_format = self.fraction, "{desc}" + " |{bar}|" * has_moved
            self.shown.set_description_str(text)

    def close(self) -> None:
        if self.shown is None:
            return
        if _in_notebook():
            _display("", "", self.shown)
        else:
            self.shown.close()


class Tracker:
    """Tells how much of one piece of work is done. The piece fills a `span` of its thread's bar."""

    def __init__(self, bar: _Bar, total: float, span: tuple[float, float]) -> None:
        self.bar, self._total, self._span = bar, total, span
        self.inner_span = span[0], span[0]

    def __call__(self, done: float, then: float | None = None) -> None:
        """Any work inside this piece takes the bar on from `done` to `then`."""
        self.bar.fraction = here = float(self._place(done))
        self.inner_span = here, here if then is None else self._place(then)
        self.bar.refresh()

    def _place(self, done: float) -> float:
        low, high = self._span
        return low + (high - low) * min(done / self._total, 1.0) if done > 0 and self._total > 0 else low


class _Thread(threading.local):
    innermost: Tracker | None = None


_thread = _Thread()


def progress(description: str, total: float) -> AbstractContextManager[Tracker]:
    """Track long work: the context yields ``report(done)``, with `done` out of `total`.

    A bar appears after two seconds, in a terminal or a notebook only, and is erased at the end.
    Contexts that nest in a thread share the bar of the outermost.
    """
    return _track(description, total, DELAY)


def no_progress() -> AbstractContextManager[Tracker]:
    """Start no bar inside this context: for workers, which share their parent's terminal."""
    return _track("", 0, math.inf)


def still_working() -> None:
    """Bring up or refresh this thread's bar, from work that cannot tell how far it has come."""
    if _thread.innermost:
        _thread.innermost.bar.refresh()


def announce(message: str) -> None:
    """Show one line, in a terminal or a notebook only."""
    if _in_notebook():
        _display(message, f'<span style="opacity: 0.7">{message}</span>')
    elif is_watched():
        if _thread.innermost and _thread.innermost.bar.shown is not None:
            _thread.innermost.bar.shown.clear()
        print(message, file=sys.stderr, flush=True)


def is_watched() -> bool:
    """Whether output leads to a terminal or to a notebook's cell."""
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def _track(description: str, total: float, delay: float) -> Iterator[Tracker]:
    outer = _thread.innermost
    bar, span = (outer.bar, outer.inner_span) if outer else (_Bar(description, delay), (0.0, 1.0))
    _thread.innermost = Tracker(bar, total, span)
    try:
        yield _thread.innermost
    finally:
        _thread.innermost = outer
        if outer is None:
            bar.close()


def _in_notebook() -> bool:
    return hasattr(ipython_shell(), "kernel")


def _display(text: str, html: str, handle: Any = None) -> Any:
    """Show something in a cell, in the place of `handle`. On stderr it would have a warning's colour."""
    from IPython.display import display

    bundle = {"text/plain": text, "text/html": html}
    if handle is None:
        return display(bundle, raw=True, display_id=True)
    handle.update(bundle, raw=True)
    return handle
