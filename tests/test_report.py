import ast
import csv
import os
import subprocess
import sys

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import sympy as sp
from matplotlib.figure import Figure

import flowopt as fo


def saved(table, folder):
    fo.Report("some/where/beta_0.1.py", arguments=["--out", str(folder)]).save(table, Figure((2, 1)))
    return pd.read_csv(folder / "beta_0.1.csv").to_dict("list")


def test_the_files_are_named_after_the_script(tmp_path):
    folder = tmp_path / "new" / "folder"
    assert saved(fo.sweep(lambda x: {"y": x / 4}, {"x": [1, 2]}), folder) == {"x": [1, 2], "y": [0.25, 0.5]}
    assert matplotlib.image.imread(folder / "beta_0.1.png").shape[:2] == (150, 300)
    assert (folder / "beta_0.1.pdf").read_bytes().startswith(b"%PDF")


def test_failures_and_named_indices_are_kept(tmp_path):
    with pytest.warns(fo.RunWarning):
        table = fo.sweep(lambda x: {"y": 1 / x}, {"x": [1, 0]})
    assert "ZeroDivisionError" in saved(table, tmp_path)["error"][1]
    means = pd.DataFrame({"a": [1, 1, 2], "error": [1, 3, 5]}).groupby("a").mean()
    assert saved(means, tmp_path) == {"a": [1, 2], "error": [2, 5]}


def test_the_command_line_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["study.py", "--quick"])
    report = fo.Report("study")
    assert report.quick and report.out.samefile(tmp_path)
    assert not fo.Report("study", arguments=[]).quick


def test_a_bad_folder_is_refused_before_any_work(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        fo.Report("study", arguments=["--out", str(tmp_path / "file")])
    assert "--out must name a folder" in capsys.readouterr().err


def test_values_are_written_in_full(tmp_path):
    long, matrix = np.random.default_rng(0).normal(size=3000), np.eye(40) / 3
    cell = {"long": long, "nested": {"m": (matrix, np.float64(0.1))}, "series": pd.Series(long), "seed": 2**60 + 1}
    with pytest.warns(fo.RunWarning):
        table = fo.sweep(lambda x: cell | {"y": -1 / x}, {"x": [3, 0]})
    saved(table, tmp_path)
    row, failed = csv.DictReader((tmp_path / "beta_0.1.csv").read_text().splitlines())
    assert ast.literal_eval(row["long"]) == list(ast.literal_eval(row["series"]).values()) == long.tolist()
    assert ast.literal_eval(row["nested"]) == {"m": (matrix.tolist(), 0.1)}
    assert (int(row["seed"]), float(row["y"]), row["error"], failed["long"]) == (2**60 + 1, -1 / 3, "", "")


def test_text_is_no_formula_to_a_spreadsheet(tmp_path):
    texts = ["-log(x)", "=1+1", " +x", "@a", -sp.Symbol("x")]
    table = pd.DataFrame({"=name": [*texts, "a\r=1"], "n": -2}, pd.Index(["-a", *"bcdeβ"], name="+key"))
    assert saved(table, tmp_path) == {
        "'+key": ["'-a", *"bcdeβ"],
        "'=name": [*(f"'{text}" for text in texts), "a\r=1"],
        "n": [-2] * 6,
    }


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "flowopt", "compare", "--potential", "β^2", "--objective", "β^4", "--start", "1", "--time", "1"],
        ["-c", "import flowopt; flowopt.Report('study', 'As β shrinks')", "--help"],
    ],
)
def test_greek_letters_reach_a_pipe_that_lacks_them(arguments, tmp_path):
    printed = subprocess.check_output(
        [sys.executable, *arguments], cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert "β" in printed.decode("unicode_escape")
