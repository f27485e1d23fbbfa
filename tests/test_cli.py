import re
import subprocess
import sys

import matplotlib.image
import pandas as pd
import pytest

from flowopt.cli import main


def test_the_built_in_example(tmp_path, capsys):
    assert main(["compare", "--out", str(tmp_path / "new" / "folder")]) == 0
    assert "mirror_descent: order 1.0" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "new" / "folder" / "study.csv")
    assert table.groupby("scheme").slope.last().tolist() == pytest.approx([1, 1], abs=0.05)
    assert matplotlib.image.imread(tmp_path / "new" / "folder" / "study.png").std() > 0


@pytest.mark.parametrize("start", ["-0.5,2", "[-0.5, 2]", "−1/2 2"])
def test_values_as_people_type_them(start, tmp_path, capsys):
    arguments = ["--potential", "-log(y) + x^2", "--objective", "-a*x + (y - x^2)^2", "--param", "a = 1"]
    arguments += ["--start", start, "--time", "1", "--scheme", "heun_dual", "--scheme", "mirror-prox"]
    assert main(["compare", *arguments, "--out", str(tmp_path)]) == 0
    assert set(pd.read_csv(tmp_path / "study.csv").scheme) == {"heun_dual", "mirror_prox"}
    assert float(re.search(r"heun_dual: order ([\d.]+)", capsys.readouterr().out)[1]) == pytest.approx(2, abs=0.05)


def test_derive(capsys):
    arguments = ["derive", "--potential", "x*asinh(x/b) - sqrt(x^2 + b^2)", "--param", "b=0.1"]
    assert main(arguments) == 0
    assert "b*sinh(theta)" in capsys.readouterr().out
    assert main([*arguments, "--latex", "--objective", "x"]) == 0
    printed = capsys.readouterr().out
    assert r"b \sinh{\left(\theta \right)}" in printed
    assert r"\eta" in printed.split("modified field of NGD")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("derive --potential sin(x)", "convex"),
        ("derive --potential x^2+print(1)", "print"),
        ("derive --potential b*x^2 --param b", "b=0.1"),
        ("derive --potential x^2 --objective a*x", "--param a=VALUE"),
        ("derive --potential x^3 --domain 0", "domain"),
        ("compare --potential x^2", "--objective and --start and --time"),
        ("compare --start 1,-1", "y = -1"),
        ("compare --start 1", "2 coordinates"),
        ("compare --start one,two", "numbers"),
        ("compare --time 0,5", "one number"),
        ("compare --time -1", "positive"),
        ("compare --scheme adamant", "mirror_descent"),
        (f"compare --out {__file__}", "exists"),
    ],
)
def test_bad_input(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "flowopt", "compare", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "example:" in finished.stdout
    assert not any(library in finished.stderr for library in ("numpy", "sympy", "numba"))


def test_values_that_the_shell_splits(tmp_path):
    line = "compare --potential x^2 + y^2 --objective -x + y^2 --start 0.2, 2 --time 1 --scheme heun_dual,mirror_prox"
    assert main([*line.split(), "--out", str(tmp_path)]) == 0
    assert set(pd.read_csv(tmp_path / "study.csv").scheme) == {"heun_dual", "mirror_prox"}
