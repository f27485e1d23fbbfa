"""Progress bars and notices, for a person who is watching and for nobody else."""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic
from typing import Any

DELAY = 2.0  # seconds; work that ends sooner shows nothing
LAYOUT = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"

Report = Callable[[float], None]


def _watched() -> bool:
    """Whether stderr leads to a terminal or to a notebook's cell."""
    stream = sys.stderr
    return stream is not None and (type(stream).__module__.startswith("ipykernel") or stream.isatty())


class _Bar:
    """The state of one piece of work, which becomes a tqdm bar when `delay` has passed."""

    def __init__(self, description: str, total: float, delay: float) -> None:
        self.description = description
        self.total = total
        self.done = 0.0
        self.due = monotonic() + delay
        self.shown: Any = None

    def report(self, done: float) -> None:
        self.done = done
        if monotonic() >= self.due:
            self._draw()

    def keep_alive(self, _inner_done: float) -> None:
        """Let inner work bring the bar up, so that a long first part is not silent."""
        self.report(self.done)

    def _draw(self) -> None:
        fraction = min(self.done / self.total, 1.0) if self.done > 0 and self.total > 0 else 0.0
        if self.shown is not None:
            self.shown.update(fraction - self.shown.n)
        elif _watched():
            from tqdm import tqdm

            self.shown = tqdm(
                desc=self.description, total=1, initial=fraction, leave=False, miniters=0, bar_format=LAYOUT
            )
        else:
            self.due = math.inf


class _Thread(threading.local):
    outermost: _Bar | None = None


_thread = _Thread()


@contextmanager
def _track(description: str, total: float, delay: float) -> Iterator[Report]:
    if _thread.outermost is not None:
        yield _thread.outermost.keep_alive
        return
    bar = _thread.outermost = _Bar(description, total, delay)
    try:
        yield bar.report
    finally:
        _thread.outermost = None
        if bar.shown is not None:
            bar.shown.close()


def progress(description: str, total: float) -> AbstractContextManager[Report]:
    """Track long work: the context yields ``report(done)``, with `done` out of `total`.

    A bar appears after two seconds, in a terminal or a notebook only, and is erased at the end.
    Where contexts nest in a thread, only the outermost shows.
    """
    return _track(description, total, DELAY)


def no_progress() -> AbstractContextManager[Report]:
    """Start no bar inside this context: for workers, which share their parent's terminal."""
    return _track("", 0, math.inf)


def announce(message: str) -> None:
    """Write one line on stderr, in a terminal or a notebook only."""
    if not _watched():
        return
    bar = _thread.outermost
    if bar is not None and bar.shown is not None:
        bar.shown.clear()
    print(message, file=sys.stderr, flush=True)
