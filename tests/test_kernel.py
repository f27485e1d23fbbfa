"""What a notebook's cells show of mistakes and of long work, in a real kernel."""

import os
import re

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

MISTAKES = {
    "'lgo' is not a function": 'fo.Potential("x*lgo(x)")',
    "FormulaError": 'fo.Scheme("theta = theta - step*grad(w")',
    "DomainError": "fo.flow(problem, -1, t=1)",
    "step must be positive": "fo.mirror_descent(problem, 1, -0.1, t=1)",
    "must be a Problem": "fo.plot.portrait(3)",
}
CELLS = {
    "set-up": """
get_ipython().set_custom_exc((KeyError,), lambda *_, tb_offset=None: print("the earlier handler"))
import flowopt as fo, flowopt.progress
problem = fo.Problem("x*log(x)", "x")""",
    **MISTAKES,
    "in full": "%tb",
    "bug inside": "run = fo.flow(problem, 1, 1); run.batch = (7,); run.value, run.ok",
    "callback": """
def gradient(w):
    raise ValueError("my own")
fo.flow(fo.Problem("x^2", fo.Objective.from_functions(sum, gradient)), 1, t=1)""",
    "earlier": "{}[1]",
    "stop": """
import _thread, threading
fo.mirror_descent(problem, 1, 1e-12, steps=1)
threading.Timer(0.5, _thread.interrupt_main).start()
fo.mirror_descent(problem, 1, 1e-12, t=1, save="last")""",
    "progress": """
flowopt.progress.DELAY = 0
flowopt.progress.announce("a notice")
with flowopt.progress.progress("work", 2) as report:
    report(1)""",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in CELLS.values()])
    kernel = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    settings = os.environ | {"IPYTHONDIR": str(tmp_path_factory.mktemp("ipython"))}
    NotebookClient(notebook, kernel, timeout=300, allow_errors=True).execute(env=settings, cleanup_kc=True)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def traceback(outputs):
    (error,) = (output for output in outputs if output.output_type == "error")
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback))


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_takes_a_few_lines(outputs, message):
    text = traceback(outputs[message])
    assert message in text and MISTAKES[message] in text
    assert len(text.splitlines()) <= 6


@pytest.mark.parametrize(
    ("cell", "place"), [("in full", "require_problem"), ("bug inside", "_shaped"), ("callback", "in gradient")]
)
def test_other_errors_keep_their_tracebacks(outputs, cell, place):
    text = traceback(outputs[cell])
    assert place in text and "Traceback" in text


def test_an_interrupted_call_takes_a_few_lines(outputs):
    line, error = traceback(outputs["stop"]).strip().splitlines()
    assert line.endswith(CELLS["stop"].splitlines()[-1]) and error.startswith("KeyboardInterrupt")


def test_an_earlier_handler_still_serves(outputs):
    assert outputs["earlier"][0].text == "the earlier handler\n"


def test_notices_are_no_warnings_and_a_finished_bar_leaves_nothing(outputs):
    assert [output.data["text/plain"] for output in outputs["progress"]] == ["a notice", ""]
