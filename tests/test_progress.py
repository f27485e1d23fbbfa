import io
import math
import subprocess
import sys
import threading

import pytest

import flowopt.progress
from flowopt.progress import announce, no_progress, progress


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """What is left on the screen, after carriage returns have overwritten the rest."""
        return [line.rstrip("\r").split("\r")[-1].strip() for line in self.getvalue().split("\n")]


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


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
        assert screen.lines()[0].startswith("flow:  25%")
        raise KeyboardInterrupt
    assert screen.lines() == [""]


@pytest.mark.parametrize(("kind", "watched"), [(Terminal, True), (Cell, True), (io.StringIO, False)])
def test_only_a_terminal_or_a_notebook_is_written_to(monkeypatch, wait, kind, watched):
    stream = stderr(monkeypatch, kind)
    announce("compiling")
    assert stream.getvalue() == ("compiling\n" if watched else "")
    with progress("flow", 2) as report:
        wait(3)
        report(1)
    assert ("50%" in stream.getvalue()) == watched


@pytest.mark.parametrize(
    ("done", "total", "text"), [(1, 0, " 0%"), (5, math.inf, " 0%"), (math.nan, 1, " 0%"), (3, 2, "100%")]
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
    assert "outer:  25%" in text and "beside:  90%" in text and "later:  90%" in text
    assert "inner" not in text and "worker" not in text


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
