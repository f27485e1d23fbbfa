import io
import itertools
import math
import re
import subprocess
import sys
import threading

import pytest
from matplotlib.figure import Figure

import flowopt as fo
import flowopt.progress
from flowopt.progress import announce, no_progress, progress


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """What is left on the screen, after carriage returns have overwritten the rest."""
        return [line.rstrip("\r").split("\r")[-1].strip() for line in self.getvalue().split("\n")]


@pytest.fixture
def wait(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(flowopt.progress, "monotonic", lambda: clock[0])
    return lambda seconds: clock.__setitem__(0, clock[0] + seconds)


def stderr(monkeypatch, kind=Terminal):
    monkeypatch.setattr(sys, "stderr", kind())
    return sys.stderr


def test_a_bar_appears_late_and_is_erased_even_by_an_interrupt(monkeypatch, wait):
    screen = stderr(monkeypatch)
    with pytest.raises(KeyboardInterrupt), progress("flow", 8) as report:
        wait(1.9)
        report(1)
        assert screen.getvalue() == ""
        wait(0.2)
        report(2)
        assert screen.lines()[0].startswith("flow: 25% in 2 s |")
        raise KeyboardInterrupt
    assert screen.lines() == [""]


@pytest.mark.parametrize(("kind", "watched"), [(Terminal, True), (io.StringIO, False)])
def test_a_file_is_not_written_to(monkeypatch, wait, kind, watched):
    stream = stderr(monkeypatch, kind)
    announce("compiling")
    assert stream.getvalue() == ("compiling\n" if watched else "")
    with progress("flow", 2) as report:
        wait(3)
        report(1)
    assert ("50%" in stream.getvalue()) == watched


@pytest.mark.parametrize(
    ("done", "total", "text"), [(1, 0, ": 3 s"), (5, math.inf, ": 3 s"), (math.nan, 1, ": 3 s"), (3, 2, "100%")]
)
def test_odd_amounts_stay_within_the_bar(monkeypatch, wait, done, total, text):
    screen = stderr(monkeypatch)
    with progress("flow", total) as report:
        wait(3)
        report(done)
    assert text in screen.getvalue()


def test_only_the_outermost_bar_of_each_thread_shows(monkeypatch, wait):
    screen = stderr(monkeypatch)

    def work(description):
        with progress(description, 10) as report:
            wait(3)
            report(9)

    with progress("outer", 4) as report:
        report(1)
        work("inner")
        thread = threading.Thread(target=work, args=["beside"])
        thread.start()
        thread.join()
    with no_progress():
        work("worker")
    work("later")
    text = screen.getvalue()
    assert "outer: 25%" in text and "beside: 90%" in text and "later: 90%" in text
    assert "inner" not in text and "worker" not in text


def test_inner_work_moves_the_bar_through_its_share(monkeypatch, wait):
    screen = stderr(monkeypatch)
    with progress("outer", 4) as report:
        report(1, 3)
        with progress("inner", 10) as inner:
            wait(3)
            inner(2)
    assert "outer: 35%" in screen.getvalue()


@pytest.mark.parametrize("work", ["closer", "flows", "frames"])
def test_long_work_tells_how_far_it_has_come(monkeypatch, work):
    monkeypatch.setattr(flowopt.progress, "monotonic", itertools.count().__next__)
    problem = fo.Problem("x^2/2 + y^2/2", "(x - 2)^2 + y^2", fo.Box(0, 1))
    run, ax = fo.mirror_descent(problem, [0.1, 0.9], 0.1, t=1), Figure((2, 2)).add_subplot()
    screen = stderr(monkeypatch)
    if work == "closer":
        fo.plot.closer(problem, 0.1, 1, resolution=3, ax=ax)
    elif work == "flows":
        fo.flow(problem, [[0.1, 0.9]] * 5, 1, method="RK45")
    else:
        fo.plot.animate(problem, run, frames=6, ax=ax).to_jshtml()
    assert len(set(re.findall(r"(\d+)%", screen.getvalue()))) >= 3


def test_a_notice_does_not_run_into_the_bar(monkeypatch, wait):
    screen = stderr(monkeypatch)
    with progress("flow", 2) as report:
        wait(3)
        report(1)
        announce("compiling")
    assert screen.lines() == ["compiling", ""]


def test_short_work_does_not_import_tqdm():
    script = (
        "import sys; from flowopt.progress import progress\n"
        "with progress('flow', 1) as report: report(1)\n"
        "print('tqdm' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
