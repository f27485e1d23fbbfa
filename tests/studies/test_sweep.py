import dataclasses
import importlib
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import joblib
import numpy as np
import pandas as pd
import pytest

import flowopt as fo
from flowopt import RunWarning
from flowopt.studies.sweeps.sweep import sweep


def logged(log, function):
    """The function, noting its calls in a file, since a list of calls would be a value that changes."""

    def run(**cell):
        with log.open("a") as file:
            print(*(cell[name] for name in sorted(cell)), file=file)
        return function(**cell)

    return run


def take(log):
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return lines


def test_rows_follow_the_grid():
    table = sweep(lambda a, b: {"power": a**b}, {"b": range(3), "a": iter([3, 2])})
    assert list(table) == ["b", "a", "power", "error"]
    assert table.values.tolist() == [[b, a, a**b, None] for b in range(3) for a in (3, 2)]
    assert table.power.dtype == np.int64


def test_clashing_names_lose_nothing():
    table = sweep(lambda step, error: {"error": 3, "step": 4, "result_error": 5}, {"step": [1], "error": [2]})
    assert table.iloc[0].to_dict() == {
        "step": 1,
        "grid_error": 2,
        "result_result_error": 3,
        "result_step": 4,
        "result_error": 5,
        "error": None,
    }


def test_values_reach_the_table_unharmed():
    def run(w0, size):
        return {"w": 2 * w0, "norm": np.array(1.5), "order": size} | ({"seed": 2**60 + 1} if size else {})

    table = sweep(run, {"w0": np.eye(2), "size": [None, 8]})
    assert table["size"].tolist() == [None, 8, None, 8]
    assert np.stack(table.w).tolist() == [[2, 0], [2, 0], [0, 2], [0, 2]]
    assert table.seed[1] == 2**60 + 1 and np.isnan(table.seed[0])
    assert table.norm.dtype == table.order.dtype == np.float64


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_failures_are_recorded_with_one_warning(n_jobs):
    with pytest.warns(RunWarning, match="2 of 4 cells failed.*x=0: ZeroDivisionError") as caught:
        table = sweep(lambda x: {"y": 1 / x} if x < 4 else x, {"x": [2, 0, 4, 1]}, n_jobs=n_jobs)
    assert [each.filename for each in caught] == [__file__]
    np.testing.assert_array_equal(table.y, [0.5, np.nan, np.nan, 1])
    assert table.error[0] is None and table.error[1] == "ZeroDivisionError: division by zero"
    assert "must return a dict" in table.error[2]


def test_workers_take_large_arrays_and_survive_a_result_that_cannot_travel():
    def run(w, lock):
        w[0] = 1
        return {"sum": w.sum(), "pid": os.getpid(), "lock": lock and threading.Lock()}

    with joblib.parallel_config(n_jobs=2), pytest.warns(RunWarning, match="cannot pickle"):
        table = sweep(run, {"w": [np.zeros(200_000)], "lock": [True, False]})
    assert table["sum"][1] == 1 and table.pid[1] != os.getpid()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": [1, 2]}, "must be a dict"),
        ({"grid": {}}, "is empty"),
        ({"grid": {"x": 1.5}}, r"write \[1.5\]"),
        ({"grid": {"x": "heun"}}, r"write \['heun'\]"),
        ({"grid": {"x": []}}, "no values"),
        ({"grid": {"x": itertools.count()}}, "over 1,000,000 cells"),
        ({"grid": {"y": [1]}}, r"names \['y'\] as keywords"),
        ({"function": 3}, "not a callable"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"n_jobs": 1.5}, "n_jobs"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**{"function": lambda x: {}, "grid": {"x": [1]}} | arguments)


@pytest.fixture(scope="module")
def cluster():
    from distributed import Client, LocalCluster

    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "allowed_failures": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=scheduler) as local,
        Client(local) as client,
    ):
        yield client


def test_a_dask_cluster_gives_the_serial_table(cluster, tmp_path):
    def run(seed, n):
        return {"error": np.random.default_rng(seed).normal() / n, "pid": os.getpid()}

    grid = {"seed": range(4), "n": [1, 0, 3]}
    with pytest.warns(RunWarning, match="4 of 12"):
        serial = sweep(run, grid)
        with joblib.parallel_config(backend="dask"):
            table = sweep(run, grid, checkpoint=tmp_path)
        resumed = sweep(run, grid, checkpoint=tmp_path)
    assert set(table.pid.dropna()) <= set(cluster.run(os.getpid).values())
    pd.testing.assert_frame_equal(table.drop(columns="pid"), serial.drop(columns="pid"))
    pd.testing.assert_frame_equal(resumed, table)


def test_what_cannot_reach_the_cluster_fails_its_own_cell(cluster, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "only_here.py").write_text("def helper(): pass")
    tools = [importlib.import_module("only_here").helper, threading.Lock(), None]
    with joblib.parallel_config(backend="dask"), pytest.warns(RunWarning, match="2 of 3"):
        table = sweep(lambda tool: {}, {"tool": tools})
    assert "No module named 'only_here'" in table.error[0]
    assert "cannot pickle" in table.error[1] and table.error[2] is None


def test_a_cell_that_kills_its_dask_worker_ends_the_sweep(cluster):
    from distributed import KilledWorker

    with joblib.parallel_config(backend="dask"):
        with pytest.raises(KilledWorker):
            sweep(lambda x: os._exit(1) if x else {}, {"x": [0, 1]})
        assert sweep(lambda x: {"y": 2 * x}, {"x": [1, 2]}).y.tolist() == [2, 4]


def test_models_and_results_travel_to_workers_and_back():
    problem = fo.Problem("w*log(w) - w", "(w - c)^2/2", params={"c": 1})
    flow, study = fo.flow(problem, 0.1, t=2), fo.compare(problem, 0.1, t=2)

    def run(c):
        changed = problem.with_params(c=c)
        return {
            "pid": os.getpid(),
            "seen": (flow([1.0]).item(), study.order["mirror_descent"]),
            "problem": changed,
            "flow": fo.flow(changed, 0.1, t=2),
            "study": fo.compare(changed, 0.1, t=2),
        }

    def logistic(c, t):
        return c / (1 + (10 * c - 1) * np.exp(-c * t))

    for row in sweep(run, {"c": [1.0, 2.0]}, n_jobs=2).itertuples():
        assert row.pid != os.getpid()
        assert row.seen == (pytest.approx(logistic(1, 1)), pytest.approx(1, abs=0.05))
        assert row.problem.field(3.0) == pytest.approx(3 * (row.c - 3))
        assert row.flow([0.7]).item() == pytest.approx(logistic(row.c, 0.7))
        measured, predicted = (errors["natural_gradient"][-1] for errors in (row.study.error, row.study.predicted))
        assert predicted == pytest.approx(measured, rel=0.05)


REAL_SCRIPT = """
import sys
import flowopt as fo

loss = fo.Objective("(w - z)^2/2", data={"z": [0, float(sys.argv[1])]})
problem = fo.Problem(fo.potentials.euclidean(), loss, fo.Box(-9, 9))
if sys.argv[2] == "used":
    fo.flow(problem, 0.0, t=1)

def run(step):
    with open("log", "a") as file:
        print(step, file=file)
    return {"run": fo.mirror_descent(problem, 0.0, step, steps=1)}

print(*(each.final.item() for each in fo.sweep(run, {"step": [0.5, 1.0]}, checkpoint="cells").run))
"""


def test_a_second_process_reuses_the_cells_of_a_real_problem(tmp_path):
    def printed_and_computed(*arguments):
        command = [sys.executable, "-c", REAL_SCRIPT, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split(), take(tmp_path / "log")

    assert printed_and_computed("2", "fresh") == (["0.5", "1.0"], ["0.5", "1.0"])
    assert printed_and_computed("2", "used") == (["0.5", "1.0"], [])
    assert printed_and_computed("4", "fresh") == (["1.0", "2.0"], ["0.5", "1.0"])


def test_only_new_failed_and_damaged_cells_are_computed(tmp_path):
    log, folder = tmp_path / "log", tmp_path / "new" / "cells"
    run = logged(log, lambda a, b: {"ratio": a / b})
    with pytest.warns(RunWarning):
        sweep(run, {"a": [1, 2], "b": [4, 0]}, checkpoint=folder)
        take(log)
        table = sweep(run, {"b": [0, 4], "a": [3, 2, 1]}, checkpoint=folder)
    assert take(log) == ["3 0", "2 0", "1 0", "3 4"]
    assert table.ratio[3:].tolist() == [0.75, 0.5, 0.25]
    damaged = next(folder.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-5])
    assert sweep(run, {"a": [1, 2, 3], "b": [4]}, checkpoint=folder).ratio.tolist() == [0.25, 0.5, 0.75]
    assert len(take(log)) == 1


def test_equal_looking_cells_are_kept_apart(tmp_path):
    def run(x):
        return {"text": repr(x), "noise": np.random.default_rng().random()}

    first, second = (sweep(run, {"x": [1, 1, 1.0, True, "1"]}, checkpoint=tmp_path) for _ in range(2))
    pd.testing.assert_frame_equal(first, second)
    assert second.noise.nunique() == 5


def test_results_may_hold_local_classes_and_lambdas(tmp_path):
    @dataclasses.dataclass
    class Fit:
        slope: float

    run = logged(tmp_path / "log", lambda x: {"fit": Fit(x), "line": lambda t: x * t})
    for calls in (["2"], []):
        table = sweep(run, {"x": [2]}, checkpoint=tmp_path)
        assert (table.fit[0].slope, table.line[0](3), take(tmp_path / "log")) == (2, 6, calls)


def test_a_result_that_cannot_be_saved_is_still_returned(tmp_path):
    with pytest.warns(RunWarning, match="could not be saved"):
        table = sweep(lambda x: {"rest": (k for k in range(x))}, {"x": [2]}, checkpoint=tmp_path)
    assert list(table.rest[0]) == [0, 1] and not list(tmp_path.iterdir())


def test_a_value_that_cannot_be_read_is_never_trusted(tmp_path):
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import splu

    def solver(factors):
        return lambda b: {"x": factors.solve(np.array([b]))[0]}

    for scale in (2, 4):
        with pytest.warns(RunWarning, match="without its checkpoint.*SuperLU"):
            table = sweep(solver(splu(scale * eye_array(1, format="csc"))), {"b": [1.0]}, checkpoint=tmp_path)
        assert table.x[0] == 1 / scale


def test_functions_in_the_grid_that_call_each_other_are_all_renewed(tmp_path):
    def even(n):
        return odd(n - 1) if n else answer

    def odd(n):
        return even(n - 1)

    for value in (1, 2):
        answer = value
        table = sweep(lambda f: {"y": f(2 if f.__name__ == "even" else 1)}, {"f": [even, odd]}, checkpoint=tmp_path)
        assert table.y.tolist() == [value, value]


def test_workers_run_an_edited_module_as_it_now_is(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for value in (1, 22):
        (tmp_path / "edited.py").write_text(f"def run(x): return {{'y': {value}}}")
        run = importlib.import_module("edited").run
        assert sweep(run, {"x": range(4)}, n_jobs=2, checkpoint=tmp_path).y.tolist() == [value] * 4
        del sys.modules["edited"]


def test_other_files_are_left_alone(tmp_path):
    notes = tmp_path / "notes.cell"
    notes.write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        sweep(lambda x: {}, {"x": [1]}, checkpoint=notes)
    sweep(lambda x: {}, {"x": [1]}, checkpoint=tmp_path)
    assert notes.read_text() == "mine"


SCRIPT = """
import os, signal, sys, time
from flowopt.studies.sweeps.sweep import sweep

def run(x):
    with open("log", "a") as file:
        print(x, file=file)
    if x == 1 and os.path.exists("stall"):
        time.sleep(600)
    return {"square": x * x}

signal.signal(signal.SIGINT, signal.default_int_handler)
print(sweep(run, {"x": range(4)}, n_jobs=int(sys.argv[1]), checkpoint="cells").square.tolist())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize(("stop", "n_jobs"), [("SIGKILL", 1), ("SIGKILL", 2), ("SIGINT", 2)])
def test_a_stopped_sweep_resumes(tmp_path, stop, n_jobs):
    finished, rest = (1, ["1", "2", "3"]) if n_jobs == 1 else (3, ["1"])
    (tmp_path / "stall").touch()
    command = [sys.executable, "-c", SCRIPT]
    process = subprocess.Popen([*command, str(n_jobs)], cwd=tmp_path, start_new_session=True)
    log, deadline = tmp_path / "log", time.monotonic() + 120
    try:
        while len(list(tmp_path.glob("cells/*.cell"))) < finished or "1" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
    finally:
        os.killpg(process.pid, getattr(signal, stop))
    assert process.wait(60) != 0
    (tmp_path / "stall").unlink()
    take(log)
    assert subprocess.check_output([*command, "1"], cwd=tmp_path, text=True).strip() == "[0, 1, 4, 9]"
    assert take(log) == rest


# Each program defines f, whose result is the number that the setting was made with.
HIDDEN_INPUTS = {
    "query": ("f = lambda: len(frame.query('a < @CUT'))", "CUT = ?"),
    "composed query": ("f = lambda: len(frame.query('a < @' + 'cut'.upper()))", "CUT = ?"),
    "eval": ("f = lambda: pd.eval('CUT + 0')", "CUT = ?"),
    "own globals": ("f = lambda: f.__globals__['CUT']", "CUT = ?"),
    "file": ("f = lambda: np.loadtxt('cu' + 't'.lower())", "Path('cut').write_text('?')"),
    "folder": (
        "f = lambda: len(list(Path('d').glob('*')))",
        "Path('d').mkdir(exist_ok=True); Path('d/1').touch(); Path('d/?').touch()",
    ),
    "cached file": (
        "g = functools.cache(lambda: int(Path('c').read_text()))\nf = lambda: g()",
        "Path('c').write_text('?'); g.cache_clear()",
    ),
    "file that is only named": ("f = lambda: os.path.getsize('data.h5')", "Path('data.h5').write_bytes(bytes(?))"),
    "environment": ("f = lambda: int(os.environ['FLOWOPT_CUT'])", "patch.setenv('FLOWOPT_CUT', '?')"),
    "library attribute": ("f = lambda: math.tau", "patch.setattr(math, 'tau', ?)"),
    "precision": ("f = lambda: len(str(mpmath.mpf(1) / 3)) - 22", "patch.setattr(mpmath.mp, 'dps', 20 + ?)"),
}


@pytest.mark.parametrize("name", HIDDEN_INPUTS)
def test_what_a_cell_reads_in_passing_renews_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program, setting = HIDDEN_INPUTS[name]
    space = {"__name__": "__main__", "patch": monkeypatch, "frame": pd.DataFrame({"a": range(5)})}
    exec(f"import functools, math, os, mpmath, numpy as np, pandas as pd\nfrom pathlib import Path\n{program}", space)
    f = space["f"]
    run = logged(tmp_path / "log", lambda x: {"y": x * f()})
    for value, computed in ((2, 2), (2, 0), (3, 2)):
        exec(setting.replace("?", str(value)), space)
        assert sweep(run, {"x": [1, 10]}, checkpoint="cells").y.tolist() == [value, 10 * value]
        assert len(take(tmp_path / "log")) == computed


@pytest.mark.parametrize("module", [np.random, random])
def test_a_global_generator_is_trusted_only_once_the_cell_has_seeded_it(module, tmp_path):
    def draw(seed):
        if seed is not None:
            module.seed(seed)
        return {"y": module.random()}

    def first(seed):
        return (np.random.RandomState if module is np.random else random.Random)(seed).random()

    for outer, computed in ((1, ["None", "7"]), (2, ["None"])):
        module.seed(outer)
        with pytest.warns(RunWarning, match="1 of 2 cells.*without first calling"):
            table = sweep(logged(tmp_path / "log", draw), {"seed": [None, 7]}, checkpoint=tmp_path)
        assert (table.y.tolist(), take(tmp_path / "log")) == ([first(outer), first(7)], computed)


def test_the_answer_of_another_program_is_not_stored(tmp_path):
    with pytest.warns(RunWarning, match="another program"):
        sweep(lambda x: {"y": subprocess.call([sys.executable, "-c", ""])}, {"x": [1]}, checkpoint=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_workers_heartbeat_is_not_taken_for_a_draw_of_the_cell(cluster, tmp_path):
    with joblib.parallel_config(backend="dask"):
        sweep(lambda x: {"y": time.sleep(1.5)}, {"x": [1, 2]}, n_jobs=2, checkpoint=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


PATCHED = """
import threading
RATE, TABLE, MISSING, LOCK = 1, {"a": 1}, object(), threading.Lock()
class Settings:
    gain = 1
def shape(): return 1
def offset(by=1): return by
def run(x, given=MISSING):
    with LOCK:
        return {"y": (RATE, TABLE["a"], Settings.gain, shape(), offset(), given is MISSING)}
"""


@pytest.mark.parametrize("backend", ["loky", "multiprocessing", "dask"])
def test_what_is_assigned_in_a_module_reaches_the_workers(backend, tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"patched_{backend}.py").write_text(PATCHED)
    if backend == "dask":
        request.getfixturevalue("cluster").run(lambda: sys.path.append(str(tmp_path)))
    module = importlib.import_module(f"patched_{backend}")
    module.RATE, module.TABLE["a"], module.Settings.gain = 2, 3, 4
    module.shape, module.offset.__defaults__ = lambda: 5, (6,)
    with joblib.parallel_config(backend=backend):
        table = sweep(module.run, {"x": range(5)}, n_jobs=2, checkpoint=tmp_path / "cells")
    assert table.y.tolist() == [(2, 3, 4, 5, 6, True)] * 5
    assert len(list((tmp_path / "cells").iterdir())) == 5
